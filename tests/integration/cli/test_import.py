"""`pytest-rig import`: what goes in as a command must come out of `plan` as the same launch."""

import json
import os
import subprocess
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import eventually, free_port

from pytest_rig.cli import importing, main
from pytest_rig.config.load import load_config
from pytest_rig.llama.client import Client
from pytest_rig.llama.flags import Flags
from pytest_rig.plan.launch import Request, resolve

OURS = ("--fit", "--metrics", "--slots", "--slot-save-path", "-lv")


@dataclass
class Imported:
    toml: str
    said: str
    plan: object

    @property
    def rig(self):
        (rig,) = tomllib.loads(self.toml)["rigs"].values()
        return rig

    def flags(self, name="r", process="server"):
        return Flags.parse(self.plan(name)[process]["argv"][1:], worker=process != "server")

    @property
    def argv(self):
        """The server's, less what every launch is given."""
        return self.flags().without([*OURS, "--host", "--port"]).argv


@pytest.fixture
def imported(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(importing, "gpus_here", list)

    def plan(name="r"):
        assert main(["plan", f"--rig={name}", "--json"]) == 0, capsys.readouterr().err
        (launch,) = json.loads(capsys.readouterr().out)["launches"]
        return {process["process"]: process for process in launch["processes"]}

    def run(text, file="pasted.txt", options=("--name=r",), code=0):
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip().encode())
        status = main(["import", file, *options])
        out, err = capsys.readouterr()
        assert status == code, err
        assert not (code and out)
        (tmp_path / "rigs.toml").write_text(out)
        return Imported(out, err, plan)

    return run


SCRIPT = r"""
    export GGML_CUDA_GRAPH_OPT=1
    # the second card
    CUDA_VISIBLE_DEVICES=1 /opt/bin/rpc-server -H 127.0.0.1 -p 50060 -c >w.log 2>&1 &
    $ CUDA_VISIBLE_DEVICES=0 OWN=1 /opt/bin/llama-server -m "/m/Modèle A.gguf" \
      --rpc 127.0.0.1:50060 -t -1 --fork-flag 7 -ot 'blk\.(1|2)\.=RPC0[127.0.0.1:50060]' -ot exps=CPU \
      --chat-template-kwargs '{"a": false}' --port 8085
"""


def test_a_script_with_a_worker_gives_back_the_same_launch(imported):
    found = imported(SCRIPT)
    endpoint = "127.0.0.1:<port of worker1>"
    assert found.argv == [
        *("-m", "/m/Modèle A.gguf", "--rpc", endpoint, "-t", "-1", "--fork-flag", "7"),
        *("-ot", rf"blk\.(1|2)\.=RPC0[{endpoint}]", "-ot", "exps=CPU", "--chat-template-kwargs", '{"a": false}'),
    ]
    server, worker = found.plan()["server"], found.plan()["worker1"]
    assert (server["argv"][0], found.flags().value("--port")) == ("/opt/bin/llama-server", "<port of server>")
    assert (found.rig["server"]["port"], found.rig["workers"][0]["port"]) == (8085, 50060)
    assert worker["argv"][1:] == ["-H", "127.0.0.1", "-p", "<port of worker1>", "-c"]
    assert (found.rig["server"]["gpu"], found.rig["workers"][0]["gpu"]) == ("CUDA0", "CUDA1")
    assert found.rig["env"] == {"GGML_CUDA_GRAPH_OPT": "1"}
    assert ("OWN" in server["env"], "OWN" in worker["env"]) == (True, False)
    assert "RPC0[{worker1}]" in found.toml
    assert "line 3: a redirection" in found.said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "  \n", "\n\n"])
def test_the_way_a_file_was_saved_changes_nothing(imported, encoding, newline):
    saved = textwrap.dedent(SCRIPT).replace("\n", newline).encode(encoding)
    assert imported(saved).rig == imported(SCRIPT).rig


@pytest.mark.parametrize(
    "text",
    [
        "(venv) me@box:~/x$ /b/llama-server -m /m.gguf \\\n> -c 8 -a 'x y'",
        "[me@box llama.cpp]$ /b/llama-server -m /m.gguf -c 8 -a x\\ y # why",
        "root@box:/# /b/llama-server -m /m.gguf -c 8 -a $'x y'",
        "```bash\n% /b/llama-server -m /m.gguf -c 8 -a 'x y'\n```",
        "/b/llama-server\u00a0\u2013m /m.gguf \u2013c 8 -a \u201cx y\u201d",
        "/b/llama-server -m /m.gguf `# the context` \\\n -c 8 \\\n # -b 1 \\\n -a 'x y'",
        "/b/llama-server -m /m.gguf\n  -c 8\n  -a 'x y'",
        "nohup stdbuf -oL /b/llama-server -m /m.gguf -c 8 -a 'x y' &> log < /dev/null & sleep 1",
        "exec 2>log; time /b/llama-server -m /m.gguf -c 8 -a 'x y' 2>&1 | tee log",
        'B=/b; N="x y"; O="-m /m.gguf -c 8"\n$B/llama-server $O -a "${N}" "$@"',
        "A=(\n -m /m.gguf # the model\n -c 8\n)\nA+=(-a 'x y')\n/b/llama-server \"${A[@]}\"",
        "(cd /x; export A=1)\ncd / && b/llama-server -m m.gguf -c ${1:-8} -a 'x y'",
        "serve() {\n if true; then /b/llama-server -m /m.gguf -c 8 -a 'x y'; fi\n}\nserve",
        "cat <<EOF\nit's /c/llama-server -m /no.gguf\nEOF\n/b/llama-server -m /m.gguf -c 8 -a 'x y'",
        "pkill llama-server; echo /c/llama-server -m /no.gguf\n/b/llama-server -m /m.gguf -c 8 -a 'x y'",
        "bash -c \"/b/llama-server -m /m.gguf -c 8 -a 'x y'\"",
        "tmux new -d -s llama-server \"/b/llama-server -m /m.gguf -c 8 -a 'x y'\"",
        "screen -dmS llama-server /b/llama-server -m /m.gguf -c 8 -a 'x y'",
        "[Service]\nWorkingDirectory=/\nExecStart=/b/llama-server -m m.gguf -c 8 -a 'x y'",
    ],
)
def test_shapes_of_a_shell_command(imported, text):
    found = imported(text)
    assert found.argv == ["-m", "/m.gguf", "-c", "8", "-a", "x y"]
    assert found.rig["variants"]["candidate"]["bin"] == "/b"
    assert "env" not in found.rig


@pytest.mark.parametrize(
    "text",
    [
        'set GGML_X=1\nC:\\b\\llama-server.exe ^\n -m "D:\\new m\\t.gguf" ^ \n -c 8 -j "{\\"a\\":1}" > log 2>&1',
        '@echo off\nREM it\'s\nset "M=D:\\new m"\nSET GGML_X=1\ncd /d C:\\b\n'
        'start "server" /b .\\llama-server.exe -m "%m%\\t.gguf" -c 8 -j "{\\"a\\":1}"\npause',
        'C:\\x>set GGML_X=1 && C:\\b\\llama-server -m "D:\\new m\\t.gguf" -c 8 -j {\\"a\\":1}',
        "PS C:\\x> $env:GGML_X = 1\nPS C:\\x> & 'C:\\b\\llama-server.exe' `\n"
        ">> -m 'D:\\new m\\t.gguf' -c 8 -j '{\"a\":1}'",
        '$env:GGML_X="1"; $D = "D:\\new m" <# a\nb #>\n'
        'C:\\b\\llama-server.exe -m "$d\\t.gguf" -c 8 -j "{`"a`":1}" *> log',
        "$env:GGML_X='1'\n$a = @(\n '-m', 'D:\\new m\\t.gguf',\n '-c', 8\n)\n$a += '-j', '{\\\"a\\\":1}'\n"
        "C:\\b\\llama-server.exe @a",
        "$env:GGML_X='1'\nStart-Process -FilePath C:\\b\\llama-server.exe -NoNewWindow "
        '-ArgumentList \'-m "D:\\new m\\t.gguf"\', \'-c 8\', \'-j "{""a"":1}"\'',
    ],
)
def test_shapes_of_a_windows_command(imported, text):
    found = imported(text)
    expected = {"env": {"GGML_X": "1"}, "argv": ["-m", "D:\\new m\\t.gguf", "-c", "8", "-j", '{"a":1}']}
    assert {"env": {"GGML_X": found.rig["env"]["GGML_X"]}, "argv": found.argv} == expected
    assert found.rig["variants"]["candidate"]["bin"] == "C:\\b"


def test_workers_keep_the_order_of_rpc_and_their_hosts(imported):
    found = imported("""
        /b/ggml-rpc-server -p 5005 -d CUDA1 &
        ssh -p 2222 me@far.example 'export A=1; CUDA_VISIBLE_DEVICES=2,3 ~/w/rpc-server -H 0.0.0.0 -p 50052 -t 4' &
        /b/rpc-server -p 7 &
        /b/llama-server -m /m.gguf --rpc far.example:50052,other.example:50052 --rpc 127.0.0.1:5005 \\
            -ot 'a=RPC[far.example:50052],b=RPC[127.0.0.1:5005],c={worker1}'
    """)
    far, other, near = found.rig["workers"]
    far_endpoint, near_endpoint = "far.example:<port of worker2>", "127.0.0.1:<port of worker4>"
    assert found.flags().value("--rpc") == f"{far_endpoint},other.example:50052,{near_endpoint}"
    assert found.flags().value("-ot") == f"a=RPC[{far_endpoint}],b=RPC[{near_endpoint}],c={{worker1}}"
    assert (far["port"], far["all_interfaces"], near["port"]) == (50052, True, 5005)
    assert (far["host"], far["gpu"], far["env"]) == ("me@far.example", ["CUDA2", "CUDA3"], {"A": "1"})
    listening = ["-H", "far.example", "-p", "<port of worker2>"]
    assert found.plan()[far["name"]]["argv"] == ["~/w/ggml-rpc-server", *listening, "-t", "4"]
    assert found.rig["ssh_args"] == ["-p", "2222"]
    assert other == {"name": "worker3", "endpoint": "other.example:50052"}
    assert (near["gpu"], "args" in near) == ("CUDA1", False)
    for note in ("line 3: no server's --rpc names this worker", "worker3, so it is attached", "how old builds"):
        assert note in found.said


def test_the_public_address_is_recorded_but_not_listened_on(imported):
    found = imported("/b/llama-server -m /m.gguf --host 0.0.0.0 --port 8080")
    assert found.rig["server"] == {"address": "0.0.0.0", "port": 8080}
    assert (found.flags().value("--host"), found.flags().value("--port")) == ("127.0.0.1", "<port of server>")
    assert "never listens where production does" in found.said


def test_a_forks_flags_pass_through_untouched(imported):
    words = "-m /m -fa -amb 512 -fmoe -mla 3 -ser 7,1 --own=a -sp 1 --lora-scaled a 0.5 -ctk kvarn6"
    assert imported(f"/b/llama-server {words}").argv == words.split()


def test_prompts_tell_which_machine_a_worker_is_on(imported):
    found = imported("""
        me@two:~$ /b/rpc-server -H 0.0.0.0 -t 2
        me@one:~$ /b/rpc-server -H 0.0.0.0 -t 1
        me@main:~$ /b/llama-server -m /m.gguf --rpc one.example:50052,two.example:50052
    """)
    assert [(worker["host"], worker["args"]) for worker in found.rig["workers"]] == [
        ("me@one", "-t 1"),
        ("me@two", "-t 2"),
    ]


def test_a_container_is_kept_with_the_hosts_paths(imported):
    found = imported("""
        sudo docker run --rm -it --gpus '"device=1,2"' -v /data/m:/models:ro -p 9000:8080 --shm-size 1g \\
          -e GGML_X=1 -e LLAMA_ARG_CTX_SIZE=64 -e LLAMA_ARG_N_PARALLEL=3 example/llama.cpp:server-cuda \\
          -m /models/a.gguf --mmproj /models/p.gguf -np 2
    """)
    assert (found.rig["model"], found.rig["args"]) == ("/data/m/a.gguf", "--ctx-size 64 --mmproj /data/m/p.gguf -np 2")
    assert found.rig["variants"]["candidate"] == {"image": "example/llama.cpp:server-cuda"}
    assert found.rig["server"] == {"port": 9000, "gpu": ["1", "2"], "gpu_order": "cuda"}
    assert found.rig["env"] == {"GGML_X": "1"}
    assert found.rig["containers"] == {"engine": "docker", "args": ["--shm-size=1g"]}
    assert "`sudo` is left out" in found.said


def test_a_process_that_names_no_card_gets_this_machines_or_is_said_to_get_none(imported, monkeypatch):
    assert "runs on the CPU" in imported("/b/llama-server -m /m.gguf -ngl 99").said
    monkeypatch.setattr(importing, "gpus_here", lambda: [{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])
    assert imported("/b/llama-server -m /m.gguf").rig["server"]["gpu"] == "all"
    assert "gpu" not in imported("CUDA_VISIBLE_DEVICES= /b/llama-server -m /m").rig.get("server", {})


def test_a_process_on_another_host_that_names_no_card_sees_all(imported):
    assert imported("ssh far.example /b/llama-server -m /m").rig["server"]["gpu"] == "all"


@pytest.mark.parametrize(
    "text",
    [
        "/b/llama serve -m /m.gguf -c 64",
        "nohup numactl -N 0 /b/llama server -m /m.gguf -c 64 &",
        "pm2 start /b/llama serve -m /m.gguf -c 64",
        'LLAMA=/b/llama; cd /; tmux new -d "$LLAMA serve -m m.gguf -c 64"',
        "[Service]\nExecStart=/b/llama serve -m /m.gguf -c 64",
        "models:\n  a:\n    cmd: /b/llama serve --port ${PORT} -m /m.gguf -c 64",
    ],
)
def test_the_unified_program_is_a_server(imported, text):
    rig = imported(text).rig
    assert (rig["model"], rig["args"], rig["variants"]["candidate"]["bin"]) == ("/m.gguf", "-c 64", "/b")
    assert rig["server"]["program"] == "llama serve"


@pytest.mark.parametrize("text", ["llama cli -m /m.gguf", "llama download -hf org/model", "ollama serve"])
def test_another_subcommand_is_no_launch(imported, text):
    assert "no launch was found" in imported(text, code=2).said


FETCH = "llama-server -hf org/model:Q4_K_M"
RUN = "docker run {} registry.example/llama.cpp:server -hf org/model:Q4_K_M"


@pytest.mark.parametrize(
    ("text", "env"),
    [
        (FETCH, None),
        (f"cd /srv; LLAMA_CACHE=cache {FETCH}", {"LLAMA_CACHE": "/srv/cache"}),
        ("LLAMA_ARG_HF_REPO=org/model:Q4_K_M HF_HOME=/hf llama serve", {"HF_HOME": "/hf"}),
        (f"sudo -u llm {FETCH}", {"XDG_CACHE_HOME": "~llm/.cache"}),
        (f"sudo nice -n 5 {FETCH}", {"XDG_CACHE_HOME": "~root/.cache"}),
        (f"su - llm -c '{FETCH}'", {"XDG_CACHE_HOME": "~llm/.cache"}),
        (f"[Service]\nUser=llm\nExecStart=/b/{FETCH}", {"XDG_CACHE_HOME": "~llm/.cache"}),
        (f"[Service]\nExecStart=/b/{FETCH}", {"XDG_CACHE_HOME": "~root/.cache"}),
        (f"[Service]\nEnvironment=LLAMA_CACHE=/c\nExecStart=/b/{FETCH}", {"LLAMA_CACHE": "/c"}),
        (RUN.format("-v /hf:/root/.cache/huggingface"), {"HF_HUB_CACHE": "/hf/hub"}),
        (RUN.format("-v /old:/root/.cache/llama.cpp"), {"LLAMA_CACHE": "/old"}),
        (RUN.format("-v /c:/root/.cache"), {"HF_HUB_CACHE": "/c/huggingface/hub", "XDG_CACHE_HOME": "/c"}),
        (RUN.format("-v /data:/models -e LLAMA_CACHE=/models/c"), {"LLAMA_CACHE": "/data/c"}),
        (RUN.format("--rm"), {"LLAMA_CACHE": "${LLAMA_CACHE}"}),
    ],
)
def test_a_download_is_kept_with_the_place_of_productions_cache(imported, text, env):
    rig = imported(text).rig
    assert ("model" in rig, Flags.parse(rig["args"].split()).value("-hf")) == (False, "org/model:Q4_K_M")
    assert rig.get("env") == env


def test_open_variables_stay_variables_and_plain_text_stays_text(imported, monkeypatch):
    found = imported("""
        export LD_LIBRARY_PATH=/cuda:$LD_LIBRARY_PATH
        CTX=${CTX:-64}
        $HOME/b/llama-server -m $MODELS/a.gguf -c $CTX --port ${PORT:-81} -a '${HOME} $${X}' -t $(nproc)
    """)
    assert "export MODELS, NPROC_3" in found.said
    for name in ("LD_LIBRARY_PATH", "PORT"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"MODELS": "/m", "NPROC_3": "5", "CTX": "32"}.items():
        monkeypatch.setenv(name, value)
    assert found.argv == ["-m", "/m/a.gguf", "-c", "32", "-a", "${HOME} $${X}", "-t", "5"]
    assert "--port ${PORT:-81}" in " ".join(found.rig["args"])
    assert found.plan()["server"]["env"]["LD_LIBRARY_PATH"] == "/cuda:"
    assert found.rig["variants"]["candidate"]["bin"] == "~/b"


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("numactl -N 0 /b/llama-server -m /m", "`numactl` is left out"),
        ("my-launcher /b/llama-server -m /m", "`my-launcher` is left out"),
        ("source env.sh\n/b/llama-server -m /m", "line 1: `source` of env.sh is not followed"),
        ("GGML_X=1\n/b/llama-server -m /m", "GGML_X is set, but neither exported nor used"),
        ("/b/llama-server -m /m --jinja $EXTRA", "$EXTRA is the value of no flag"),
        ("/b/llama-server -m /my model.gguf", "more follows -m than it takes (left out)"),
        ("/b/llama-server serve -m /m", "and its first flag"),
        ("/b/llama-server -hf org/model", "downloads nothing"),
        ("/b/llama-server --models-preset p.ini", "served_model"),
        ("if x; then export A=1; fi; /b/llama-server -m /m", "A is set only in a branch"),
        ("/b/llama-server -m ${M%.bin}", "operator"),
        ("/b/llama-server-cuda -m /m", "usual name"),
        ("llama-server -m /m", "export LLAMA_BIN"),
        ("-m /m -c 8", "export LLAMA_BIN"),
        ("[a]\nmodel = /m\nload-on-startup = true", "line 3: load-on-startup is the router's"),
        ("[a]\nmodel = /m#1.gguf", "ends at its #"),
    ],
)
def test_what_cannot_be_placed_is_said_twice(imported, text, note):
    found = imported(text)
    assert note in found.said
    assert any(note in line for line in found.toml.splitlines() if line.startswith("# NOTE"))


def test_nothing_is_run(imported, tmp_path):
    imported("touch a; X=$(touch b) Y=`touch c`\n/b/llama-server -m /m -c $X -t $Y > d")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pasted.txt", "rigs.toml"]


def test_secrets_become_variables(imported, monkeypatch):
    found = imported("""
        K=sk-first-0001; export HF_TOKEN=hf_second0002 DB_PASSWORD=${PW:-third-0003}
        curl -H "Authorization: Bearer sk-fourth-0004" localhost
        /b/llama-server -m /m --api-key=$K -hft hf_fifth0005 --fork-url http://me:sixth-0006@x.example -a "is $K"
    """)
    assert "000" not in found.toml + found.said
    names = ("LLAMA_API_KEY", "HF_TOKEN", "HF_TOKEN_2", "PW", "SECRET_IN_FORK_URL")
    for name in names:
        assert name in found.said
        monkeypatch.setenv(name, name.lower())
    flags = resolve(load_config(Path("rigs.toml")).rig("r"), Request()).server.flags
    assert (flags.value("--api-key"), flags.value("-a")) == ("llama_api_key", "is llama_api_key")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no launch was found"),
        ("/b/rpc-server -p 1\n/b/llama-bench -m /m", "`llama-bench` is neither"),
        ("ls\n/b/llama-server -m '/m", "pasted.txt:2: a ' is never closed"),
        ('/b/llama-server -m "/m', 'a " is never closed'),
        ("/b/llama-server -m $(x", "a $( is never closed"),
        ('llama-server.exe ^\n -m "D:\\m', 'a " is never closed'),
        ("[a]\nmodel = /m\n--jinja", "pasted.txt:3: is neither"),
        ("[a]\nModel = /m", "pasted.txt:2: llama.cpp knows no key Model; write model"),
        ("word " * 3000, "more than 2000 words"),
        ("A=0123456789\n" + "A=$A$A\n" * 40, "more than 4 MiB"),
        ("$(" * 3000 + "${a:-" * 3000 + "}" * 3000, "never closed"),
        ("${a:-" * 3000 + "}" * 3000, "nested too deeply"),
        (b"#" * (1024**2 + 1), "larger than 1 MiB"),
        (b"\x7fELF\0\0\0\x01", "not a text file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_read_is_refused(imported, text, message):
    assert message in imported(text, code=2).said


def test_a_short_secret_is_not_left_in_the_variable_that_held_it(imported):
    assert "hush" not in imported("set K=hush\nllama-server.exe -m m --api-key %K%").toml


def test_names(imported):
    def names(text, *options):
        return list(tomllib.loads(imported(text, "my start.txt", options).toml)["rigs"])

    assert names("llama-server -m /a; llama-server -m /b") == ["my-start", "my-start-2"]
    preset = "[org/qwen3.8:Q4]\nm = /a\n[b]\nm = /b"
    assert names(preset) == ["org-qwen3.8-Q4", "b"]
    assert names(preset, "--name=x") == ["x-org-qwen3.8-Q4", "x-b"]
    assert "try 'a-b'" in imported(preset, options=["--name=a b"], code=2).said


PRESET = r"""
    version = 1
    [*]
    t = 8
    ctk = q8_0
    cache-type-v = q8_0
    no-warmup = true
    jinja = false
    [one]
    model = /m/one.gguf
    threads = 3 ; a comment
    cache-type-k = f16
    cache-type-k = q5_1
    c = 100
    ctx-size = 200
    LLAMA_ARG_CTX_SIZE = 300
    LLAMA_ARG_BATCH = 64
    nocb = true
    no-kv-offload = false
    swa-full = false
    ignore-eos = False
    context-shift = TRUE
    no-repack = True
    jinja = on
    ot = blk\.([0-7]|10)\.ffn_.*=CPU#x
    chat-template-kwargs = {"a": "b c"}
    reasoning-budget-message = "quoted"
    #mmdev = RPC0
    [two]
    ub = 32
    [two]
    m = /m/two.gguf
    warmup = true
"""


def test_a_preset_is_read_as_the_real_router_reads_it(imported, tmp_path, llama_bin):
    found, port = imported(PRESET, "p.ini", ()), free_port()
    argv = [llama_bin / "llama-server", "--models-preset", "p.ini", "--host", "127.0.0.1", "--port", str(port)]
    env = dict.fromkeys(("HOME", "LLAMA_CACHE", "XDG_CONFIG_HOME"), str(tmp_path))
    with subprocess.Popen([*argv, "--offline"], env=env) as router:
        try:
            client = Client(f"http://127.0.0.1:{port}")
            eventually(client.is_healthy)
            rendered = {model["id"]: model["status"]["args"][1:] for model in client.call("/models")["data"]}
        finally:
            router.kill()

    def meaning(flags):
        flags = flags.without([*OURS, "--host", "--port", "--alias", "--offline"])
        return {flag.name: flag.value or flags.switch(flag.spelling) for flag in flags}

    assert set(rendered) == set(tomllib.loads(found.toml)["rigs"]) == {"one", "two"}
    for name, words in rendered.items():
        assert meaning(found.flags(name)) == meaning(Flags.parse(words))
    assert meaning(found.flags("one"))["--ctx-size"] == "200"


def test_a_forks_keys_in_a_preset_pass_through(imported):
    found = imported("[a]\nmodel = /m\nctk = kvarn6\nkv-stage = 2\nturbo = true\nslow = false")
    assert found.argv == ["-m", "/m", "-ctk", "kvarn6", "--kv-stage", "2", "--turbo"]
    assert "slow is no stock flag" in found.said


def test_a_bare_name_in_a_batch_file_is_in_the_folder_that_it_changed_to(imported):
    found = imported('@echo off\ncd /d "F:\\my llama"\nllama-server.exe -m F:\\m.gguf')
    assert found.rig["variants"]["candidate"]["bin"] == "F:\\my llama"
