# ---- What follows is the same in every script. ----

LC_ALL=C
export LC_ALL

fault() {
    printf 'THE FAULT SHOWS: %s\n' "$1"
    exit 1
}

cannot_tell() {
    printf 'cannot tell: %s\n' "$1" >&2
    exit 2
}

# call PATH [CURL OPTION...] becomes curl, so it is always run in a subshell.
call() {
    path=$1
    shift
    exec curl -q -sS -N -g --path-as-is --noproxy localhost,127.0.0.1 --max-time "$TIMEOUT" -H 'Expect:' "$@" \
        --url "$url$path"
}

# status_of PATH prints the status of a GET, or 000.
status_of() {
    (call "$1" -H "@$work/key" -o /dev/null -w '%{http_code}' 2>/dev/null)
}

# begin URL
begin() {
    [ $# -eq 1 ] || cannot_tell "give the server's address, as in: sh $0 http://127.0.0.1:8080"
    command -v curl >/dev/null || cannot_tell "curl is not installed"
    url=${1%/}
    work=$(mktemp -d) || exit 2
    trap 'rm -rf "$work"' EXIT
    trap 'exit 130' INT TERM
    # The key goes through a file, since every user of the machine can read a command line.
    : >"$work/key"
    [ -z "${LLAMA_API_KEY:-}" ] || printf 'Authorization: Bearer %s\n' "$LLAMA_API_KEY" >"$work/key"
    under_way=
}

require_server() {
    [ "$(status_of /health)" = 200 ] || cannot_tell "no server is ready at $url"
    [ "$(status_of /props)" != 401 ] || cannot_tell "the server wants a key; set LLAMA_API_KEY"
    send 0 GET /props ''
}

# require_model NAME... ends the script if the server has loaded a file of none of these names. A router names none.
require_model() {
    loaded=$(text_at 0 model_path | tr -d '\000-\037\177')
    loaded=${loaded##*[/\\]}
    [ "${loaded%.gguf}" != "$loaded" ] || return 0
    for name do
        [ "$loaded" != "$name" ] || return 0
    done
    cannot_tell "the server has $loaded, and this script is for $1; see the command at its top"
}

# start NUMBER METHOD PATH BODY [--escaped] [--no-key] [--hang-up] [HEADER...] sends a request and does not wait.
start() {
    number=$1 method=$2 path=$3 body=$4 file=$work/$1
    shift 4
    printf %s "$body" >"$file.sent"
    cp "$work/key" "$file.headers"
    rm -f "$file.reply" "$file.hangs-up"
    for option do
        case $option in
            --escaped) printf %b "$body" >"$file.sent" ;;
            --no-key) : >"$file.headers" ;;
            --hang-up) : >"$file.hangs-up" ;;
            *) printf '%s\n' "$option" >>"$file.headers" ;;
        esac
    done
    grep -qi '^content-type:' "$file.headers" || echo 'Content-Type: application/json' >>"$file.headers"
    set -- -X "$method"
    [ "$method" != HEAD ] || set -- --head
    if [ -n "$body" ] || [ "$method" = POST ]; then
        set -- "$@" --data-binary "@$file.sent"
    fi
    call "$path" "$@" -H "@$file.headers" -o "$file.reply" -w '%{http_code}\n%{time_total}\n%{content_type}\n' \
        >"$file.facts" 2>"$file.error" &
    under_way="$under_way $number:$!"
}

# Waits, for 5 s at most, until every request under way has the start of its reply.
await_beginnings() {
    tries=100
    for each in $under_way; do
        while [ ! -s "$work/${each%:*}.reply" ] && [ $((tries -= 1)) -gt 0 ]; do
            sleep 0.05 2>/dev/null || tries=0
        done
    done
}

# Waits for the requests under way. One that gets no whole reply is a fault.
finish() {
    for each in $under_way; do
        if [ -e "$work/${each%:*}.hangs-up" ]; then
            pid=${each#*:}
            await_beginnings
            kill "$pid" 2>/dev/null
        fi
    done
    for each in $under_way; do
        number=${each%:*}
        if ! wait "${each#*:}" 2>/dev/null && [ ! -e "$work/$number.hangs-up" ]; then
            fault "request $number got no whole reply: $(cat "$work/$number.error")"
        fi
    done
    under_way=
}

send() {
    start "$@"
    finish
}

# Prints a line for each value in a reply: its path, its type and its JSON text. A stream is an array of events.
values_of() {
    awk 'NR == 1 { print "@status\tnumber\t" $0 + 0 } NR == 2 { print "@seconds\tnumber\t" $0 }
         NR == 3 { print "@content-type\tstring\t" $0 }' "$work/$1.facts"
    : >>"$work/$1.reply"
    awk '
    function here() { return prefix[depth] (is_array[depth] ? count[depth]++ : key[depth]) }
    function emit(type, text) { print here() "\t" type "\t" text }
    function plain(text) { gsub(/\001/, backslash backslash, text); gsub(/\002/, "\\\"", text); return text }
    function read_token(token,    path) {
        if (token == "{" || token == "[") {
            path = here()
            if (path != "") print path "\t" (token == "{" ? "object" : "array") "\t"
            depth++
            prefix[depth] = path == "" ? "" : path "."
            is_array[depth] = token == "["
            count[depth] = 0
            wants_key = token == "{"
        }
        else if (token == "}" || token == "]") { depth--; wants_key = 0 }
        else if (token == ",") wants_key = !is_array[depth]
        else if (token == "true" || token == "false") emit("boolean", token)
        else if (token == "null") emit("null", token)
        else if (token ~ /^-?[0-9]/) emit("number", token)
    }
    function read_json(text,    parts, tokens, i, j, n, m) {
        gsub(/\\\\/, "\001", text)
        gsub(/\\"/, "\002", text)
        n = split(text, parts, "\"")
        for (i = 1; i <= n; i++) {
            if (i % 2) {
                gsub(/[]{}[,:]/, " & ", parts[i])
                m = split(parts[i], tokens, " ")
                for (j = 1; j <= m; j++) read_token(tokens[j])
            }
            else if (wants_key) { key[depth] = plain(parts[i]); wants_key = 0 }
            else emit("string", plain(parts[i]))
        }
    }
    BEGIN {
        depth = 0
        # Implementations disagree on how many backslashes in a replacement make one.
        probe = "xx"; gsub(/x/, "\\\\", probe)
        backslash = length(probe) == 2 ? "\\\\" : "\\"
    }
    { sub(/\r$/, "") }
    NR == 1 && /^(data|event|error)?:/ { is_stream = 1; read_token("[") }
    {
        line = $0
        gsub(/\\/, backslash backslash, line); gsub(/"/, "\\\"", line); gsub(/\t/, "\\t", line)
        print "@body\tstring\t" (NR > 1 ? "\\n" : "") line
    }
    !is_stream { read_json($0); next }
    /^event: / { print (count[1] + 0) ".@event\tstring\t" substr($0, 8) }
    /^data: \[DONE\]/ { emit("string", "[DONE]"); next }
    /^data: / { read_json(substr($0, 7)) }
    /^error: / { read_json("{\"error\":" substr($0, 8) "}") }
    ' "$work/$1.reply"
}

# values_at NUMBER FIELD prints the type and the text of each value at the field. * stands for any index or key.
values_at() {
    values_of "$1" | FIELD=$2 awk -F '\t' '
    function matches(pattern,    wanted, i) {
        if (split(pattern, wanted, ".") != parts) return 0
        for (i = 1; i <= parts; i++) if (wanted[i] != "*" && (wanted[i] "") != (path[i] "")) return 0
        return wanted[1] != "*" || path[1] !~ /^@/
    }
    BEGIN { patterns = split(ENVIRON["FIELD"], pattern, "|") }
    {
        parts = split($1, path, ".")
        for (n = 1; n <= patterns; n++) if (matches(pattern[n])) { print $2 "\t" $3; break }
    }'
}

# text_at NUMBER FIELD prints the strings at the field, joined.
text_at() {
    values_at "$1" "$2" | awk -F '\t' '$1 == "string" { printf "%s", $2 }'
}

# check WHAT RULE [VALUE] [LIMIT] reads values, prints what it found, and fails if they break the rule.
check() {
    printf '%s\n' "${3:-}" >"$work/wanted"
    WHAT=$1 RULE=$2 LIMIT=${4:-0} WANTED=$work/wanted awk -F '\t' '
    function short(text) { return length(text) > 200 ? substr(text, 1, 200) "..." : text }
    { count++; last = $2; last_type = $1; types[$1] = 1 }
    $1 == "string" { text = text $2 }
    $1 == "number" { number[++numbers] = $2 }
    END {
        getline wanted <ENVIRON["WANTED"]
        rule = ENVIRON["RULE"]
        found = !count ? "missing" : last_type == "string" ? "\"" short(text) "\"" : last == "" ? last_type : last
        if (rule == "equals" && last_type == "number") holds = wanted ~ /^-?[0-9]/ && last + 0 == wanted + 0
        else if (rule == "equals") holds = count && (last_type == "string" ? "\"" last "\"" : last "") == wanted ""
        else if (rule == "present") holds = count > 0
        else if (rule == "absent") holds = count == 0
        else if (rule == "type") holds = wanted in types
        else if (rule == "never-type") holds = !(wanted in types)
        else if (rule == "count") { holds = count == wanted + 0; found = (count + 0) " values" }
        else if (rule == "text" || rule == "same-as") holds = text "" == wanted ""
        else if (rule == "differs-from") holds = text "" != wanted ""
        else if (rule == "contains") holds = wanted == "" || index(text, wanted) > 0
        else if (rule == "lacks") holds = index(text, wanted) == 0
        else if (rule == "not-empty") holds = text != ""
        else if (rule == "at-least") holds = numbers && number[numbers] + 0 >= wanted + 0
        else if (rule == "at-most") holds = numbers && number[numbers] + 0 <= wanted + 0
        else if (rule == "near") {
            n = split(wanted, reference, " ")
            for (i = 1; i <= n; i++) { gap = number[i] - reference[i]; sum += gap < 0 ? -gap : gap }
            holds = numbers >= n && (!n || sum / n <= ENVIRON["LIMIT"] + 0)
            if (numbers < n) found = (numbers + 0) " numbers, not " n
            else found = n > 1 ? "off by " sum / n " on average" : number[1]
        }
        print ENVIRON["WHAT"] " is " found
        exit holds ? 0 : 10
    }' >"$work/found"
}

# conclude STATUS SAYS takes the status of `check`, and what a good build does.
conclude() {
    [ "$1" -eq 0 ] || [ "$1" -eq 10 ] || cannot_tell "awk failed"
    found=$(tr -d '\000-\037\177' <"$work/found")
    [ "$1" -eq 0 ] || fault "$found; on a good build $2"
    printf 'as on a good build: %s\n' "$found"
}

# expect SAYS NUMBER FIELD RULE [VALUE] [LIMIT]
expect() {
    values_at "$2" "$3" | check "$3 in reply $2" "$4" "${5:-}" "${6:-}"
    conclude $? "$1"
}

# expect_median SAYS NUMBERS FIELD RULE VALUE judges the median over several replies.
expect_median() {
    for number in $2; do
        values_at "$number" "$3" | tail -n 1
    done | sort -n -k 2 | awk '{ line[NR] = $0 } END { if (NR) print line[int((NR + 1) / 2)] }' |
        check "the median of $3" "$4" "$5"
    conclude $? "$1"
}

# usage @memory|@descriptors prints the process's resident KiB, or the number of its open files.
usage() {
    if [ -z "${LLAMA_PID:-}" ]; then
        port=${url##*:}
        LLAMA_PID=$(ps -A -ww -o pid= -o args= | PORT=${port%%/*} awk '
            $2 ~ /llama/ && ($0 " ") ~ ("--port[ =]" ENVIRON["PORT"] " ") { print $1; exit }')
    fi
    kill -0 "$LLAMA_PID" 2>/dev/null || cannot_tell "run this on the server's machine, with its process id in LLAMA_PID"
    if [ "$1" = @memory ]; then
        ps -o rss= -p "$LLAMA_PID"
    elif [ -d "/proc/$LLAMA_PID/fd" ]; then
        find "/proc/$LLAMA_PID/fd/" | wc -l
    else
        lsof -p "$LLAMA_PID" | wc -l
    fi
}

# repeat COUNT sends all the requests that many times.
repeat() {
    rounds_left=$1
    while [ $((rounds_left -= 1)) -ge 0 ]; do
        requests
    done
}

# expect_growth SAYS @memory|@descriptors ROUNDS REQUESTS MOST sends more rounds, and judges the growth for each request.
expect_growth() {
    before=$(usage "$2") || exit
    repeat "$3"
    after=$(usage "$2") || exit
    echo "$before $after $4" | awk '{ print "number\t" ($2 - $1) / $3 }' | check "the growth for each request" at-most "$5"
    conclude $? "$1"
}

main "$@"
