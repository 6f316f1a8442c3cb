"""`pytest-rig import` on the files that people keep: each gives the right rig, or a refusal that says why.

The files in tests/field/ and in this module are made up, and are only ever read.
"""

import os
import shlex
import textwrap
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import REPOSITORY

from pytest_rig.cli import importing, main
from pytest_rig.config.load import parse_config
from pytest_rig.tools import importers

FIELD = REPOSITORY / "tests" / "field"
IMAGE = "registry.example/llama.cpp:server"
WREN = "/srv/gguf/wren-9b.gguf"


def flat(table, prefix=""):
    """{"server.port": 1, "workers.0.host": ...}, with the server's arguments as one text."""
    for key, value in table.items() if isinstance(table, dict) else enumerate(table):
        if isinstance(value, dict) or key == "workers":
            yield from flat(value, f"{prefix}{key}.")
        else:
            text = shlex.join(value) if key == "args" and isinstance(value, list) else value
            yield f"{prefix}{key}".removeprefix("variants.candidate."), text


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Writes the files and imports those in `given`, by default the first. Gives the rigs, or the refusal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(importing, "gpus_here", lambda: [{"uuid": "GPU-a"}])

    def run(files, *given, code=0):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n").replace("HERE", str(tmp_path)))
        status = main(["import", *map(str, given or list(files)[:1])])
        out, run.said = (text.replace(str(tmp_path), "HERE") for text in capsys.readouterr())
        assert (status, bool(out)) == (code, not code), run.said + out
        return run.said if code else {name: dict(flat(rig)) for name, rig in tomllib.loads(out)["rigs"].items()}

    return run


def holds(rigs, *expected):
    """None stands for a key that must be missing."""
    assert len(rigs) == len(expected), rigs
    assert [{key: rig.get(key) for key in keys} for rig, keys in zip(rigs.values(), expected, strict=True)] == [
        *expected
    ]


def workers(key, *values):
    return {f"workers.{number}.{key}": value for number, value in enumerate([*values, None])}


FIELD_RIGS = {
    "compose-one-service.yml": [
        {"model": WREN, "server.port": 8141, "env.GGML_CUDA_GRAPH_OPT": "1", "args": "-c 12288 -ngl 99", "bin": None}
        | {"image": f"{IMAGE}-cuda", "production.health": "http://127.0.0.1:8141/health", "server.gpu": None}
        | {"production.stop": f"docker compose -f {FIELD}/compose-one-service.yml stop chat"}
    ],
    "quadlet.container": [
        {"model": WREN, "server.port": 8143, "args": "-c 16384 -ngl 99", "env.GGML_VK_DISABLE_COOPMAT": "1"}
        | {"image": f"{IMAGE}-vulkan", "containers.engine": "podman", "server.gpu": "all", "containers.args": None}
        | {"production.start": "systemctl --user start quadlet.service"}
    ],
    "user-unit-home.service": [
        {"model": "~/gguf/wren-9b.gguf", "bin": "~/llm/bin", "args": "-c 32768", "server.port": 8145}
        | {"production.stop": "systemctl --user stop user-unit-home.service"}
    ],
    "swap-macros.yaml": [
        {"model": WREN, "bin": "/opt/llm/bin", "args": "-ngl 99 -c 16384", "server.port": None}
        | {"production.holds_memory": False, "production.url": "http://127.0.0.1:8080/upstream/wren"},
        {"model": "/srv/gguf/heron-3b.gguf", "bin": "/opt/llm/bin", "args": "-ngl 99 -c 4096"},
    ],
    "installer-version-first.sh": [{"model": WREN, "bin": "/opt/llm/build/bin", "args": "-c 8192"}],
    "windows-relative-path.txt": [
        {"model": r"Wren-9B\wren-9b-q5.gguf", "server.port": 8149}
        | {"args": r"-t 12 -ngl 99 -c 24576 -ot blk\.(1[0-9])\.ffn_.*=CPU"}
    ],
    "placeholder-key.sh": [{"args": "--api-key ${YOUR_KEY} -c 8192", "server.port": 8151}],
    "ssh-loop.sh": [workers("host", "north.example", "south.example", "west.example") | workers("port", *[50071] * 3)],
    "launch-agent.plist": [
        {"model": "/Users/demo/gguf/wren-9b.gguf", "bin": "/opt/homebrew/bin", "args": "-c 8192", "server.port": 8153}
        | {"production.stop": f"launchctl bootout gui/$(id -u) {FIELD}/launch-agent.plist"}
    ],
    "unit-settings-last.service": [
        {"model": "/srv/chat/models/wren-9b.gguf", "server.port": 8155, "env.GGML_VK_DISABLE_F16": "1"}
        | {"production.stop": "sudo -n systemctl stop unit-settings-last.service"}
    ],
    "program-in-variable.sh": [{"model": WREN, "bin": "/opt/llm/bin", "args": "-c 8192"}],
    "ssh-here-document.sh": [workers("host", "ops@north.example") | workers("port", 50073)],
    "pod-args-list.yaml": [
        {"model": "/models/wren-9b.gguf", "args": "--ctx-size 8192", "image": IMAGE, "production.health": None}
    ],
    "named-volume.sh": [
        {"model": "${VOLUME_LLM_DATA}/wren-9b.gguf", "server.port": 8159, "image": IMAGE, "containers.engine": "docker"}
    ],
    "compose-with-workers.yml": [
        {"model": "/srv/gguf/condor-70b.gguf", "args": "--flash-attn on -ot exps=RPC0[{worker1}]", "server.gpu": "0"}
        | {"server.port": 8141, "server.address": None, "containers.engine": None}
        | {"containers.args": "--ulimit=memlock=-1:-1 --shm-size=2gb", "production.api_key": "${LLAMA_API_KEY}"}
        | {"production.start": f"docker compose -f {FIELD}/compose-with-workers.yml start right left chat"}
        | workers("gpu", "1", "2")
        | workers("image.candidate", *["registry.example/llama.cpp:rpc-${TAG:-cuda}"] * 2)
        | {f"workers.1.{key}": None for key in ("host", "address", "port", "all_interfaces", "args")}
    ],
    "deployment-with-workers.yaml": [
        {"model": WREN, "args": "--ctx-size 4096 -fa on", "server.gpu": "0", "server.port": 30080}
        | {"server.env.LLAMA_API_KEY": "${LLAMA_API_KEY}", "containers.args": "--memory=16384m"}
        | {"production.health": "http://127.0.0.1:30080/health", "workers.0.endpoint": None, "workers.1.host": None}
        | {
            "production.start": "kubectl scale --namespace=llm --replicas=2 statefulset/rpc && "
            "kubectl scale --namespace=llm --replicas=1 deployment/chat"
        }
        | workers("name", "worker1", "worker2")
    ],
}


@pytest.mark.parametrize("name", FIELD_RIGS)
def test_a_file_from_the_field(run, name):
    holds(run({}, FIELD / name), *FIELD_RIGS[name])


def compose(*lines, command="-m /m/a.gguf"):
    own = "".join(f"    {line}\n" for line in (f"image: {IMAGE}", f"command: {command}", *lines))
    return f"services:\n  chat:\n{own}"


def unit(*lines, start="/b/llama-server -m /m.gguf"):
    return "\n".join(["[Service]", f"ExecStart={start}", *lines])


def pod(*lines, more=""):
    own = "".join(f"      {line}\n" for line in lines)
    return f"apiVersion: v1\nkind: Pod\nmetadata: {{name: p}}\nspec:\n  containers:\n    - image: {IMAGE}\n{own}{more}"


def plist(*words, more=""):
    array = "".join(f"<string>{word}</string>" for word in words)
    return f"<plist><dict><key>ProgramArguments</key><array>{array}</array>{more}</dict></plist>"


SWAP = "models:\n  wren:\n    cmd: /app/llama-server --port ${PORT} -m /models/a.gguf\n"
SERVE = "\n/b/llama-server -m /m.gguf"
TWO = workers("host", "a.example", "b.example") | workers("port", 50052, 50053)
TO_TWO = f"{SERVE} --rpc a.example:50052,b.example:50053"

RIGS = {
    "compose: .env, env_file and the override file": (
        {
            "app/compose.yaml": compose(
                "volumes: ['${DIR:-./none}:/m', './t.jinja:/t.jinja:ro', '/opt/rocm:/opt/rocm', '/etc/icd:/icd']",
                "env_file: [a.env, {path: gone.env, required: false}]",
                "environment: [B=2, FROM_DOT_ENV, 'C=$$HOME', VK_ICD=/icd/x.json]",
                "ports: ['${PORT:-81}:8080']",
                command="-m /m/${FILE:?name it} -c ${CTX-64} --chat-template-file /t.jinja ${MORE:--t 2}",
            ),
            "app/.env": "DIR=../gguf # a remark\nexport FILE='a$1.gguf'\nFROM_DOT_ENV=\"${DIR}!\"",
            "app/a.env": "A=1\nB=1",
            "app/compose.override.yaml": "services:\n  chat:\n    mem_limit: 8g\n    environment: {A: 010}",
        },
        {"model": "HERE/gguf/a$1.gguf", "env.A": "010", "env.B": "2", "env.C": "$HOME", "env.FROM_DOT_ENV": "../gguf!"}
        | {"args": "-c '${CTX:-64}' --chat-template-file HERE/app/t.jinja -t 2 --port '${PORT:-81}'"}
        | {"containers.args": "--memory=8g", "containers.mounts": ["/etc/icd", "/opt/rocm"]}
        | {"env.VK_ICD": "/etc/icd/x.json", "production.health": "http://127.0.0.1:${PORT:-81}/health"},
    ),
    "compose: extends and include": (
        {
            "c.yml": "include: [sub/x.yml]",
            "sub/x.yml": "services:\n  big:\n    extends: {file: ../base/b.yml, service: chat}\n    cpuset: 0-3",
            "base/b.yml": compose("volumes: [./gguf:/m]"),
        },
        {"model": "HERE/base/gguf/a.gguf", "containers.args": "--cpuset-cpus=0-3", "production.stop": None},
    ),
    "compose: a shell as the entrypoint, on the host's network": (
        {
            "c.yml": compose(
                *("entrypoint: [sh, -c]", "network_mode: host", "environment: {N: 8}", "volumes: [data:/m]"),
                command="['exec /app/llama-server -m /m/a.gguf -c $$N --port 81 --log-file /m/log']",
            )
            + "volumes:\n  data:\n    driver_opts: {type: none, o: bind, device: /srv}"
        },
        {"model": "/srv/a.gguf", "args": "-c 8", "production.health": "http://127.0.0.1:81/health"},
    ),
    "compose: a mounted script, a build and a relative path": (
        {
            "My.App/c.yml": "services:\n  chat:\n    build: .\n    entrypoint: /go.sh\n    command: -c 8\n"
            "    volumes: [./go.sh:/go.sh, ~/gguf:/app/models]",
            "My.App/go.sh": 'exec ./llama-server -m models/a.gguf "$@"',
        },
        {"model": "~/gguf/a.gguf", "args": "-c 8", "image": "myapp-chat"},
    ),
    "compose: a router": (
        {"c.yml": compose("volumes: [/srv:/m]", "ports: [81:8080]", command="--models-preset /m/p.ini --models-max 1")},
        {"model": None, "router.preset": "/srv/p.ini", "args": "--models-max 1", "production.holds_memory": False}
        | {"containers.args": "--volume=/srv:/m:ro"},
    ),
    "compose: llama-swap's image": (
        {
            "c.yml": "services:\n  swap:\n    image: registry.example/llama-swap:cuda\n    runtime: nvidia\n"
            "    ports: [9292:8080]\n    volumes: [/srv:/models, ./s.yaml:/app/config.yaml]",
            "s.yaml": SWAP,
        },
        {"model": "/srv/a.gguf", "image": "registry.example/llama-swap:cuda", "server.gpu": "all"}
        | {"server.port": None, "production.health": "http://127.0.0.1:9292/health"},
    ),
    "unit: environment files and drop-ins": (
        {
            "chat@big.service": unit("Environment=A=0 B=1 GONE=1", "EnvironmentFile=HERE/%i.env", "User=llm"),
            "big.env": "# x\nA=1\nFLAGS=\"-c\u00a08 \\\n -a 'x y'\"\n;B=2\nC=$A",
            "chat@.service.d/20-late.conf": "[Service]\nEnvironment=A=2 B=3\nUnsetEnvironment=GONE FLAG",
            "chat@big.service.d/10-early.conf": "[Service]\nEnvironment=B=2\nExecStart=\n"
            "  ExecStart=-/c/llama-server -m ${HOME}/%i.gguf \\\n# -t 1 \\\n  $FLAGS -ot 'a\\.b=CPU' -r 5%%$$",
        },
        {"model": "~llm/big.gguf", "bin": "/c", "args": r"-c 8 -a 'x y' -ot 'a\.b=CPU' -r '5%$'", "env.GONE": None}
        | {"env.A": "1", "env.B": "3", "env.C": "$A", "production.stop": "sudo -n systemctl stop chat@big.service"},
    ),
    "unit: as systemctl cat prints it": (
        {
            "out.txt": "$ systemctl --user cat chat\n# /home/demo/.config/systemd/user/chat.service\n"
            + unit("# override.conf", "[Service]", "ExecStart=", "ExecStart=/c/llama-server -m a.gguf --host ::1")
        },
        {"model": "~/a.gguf", "bin": "/c", "production.stop": "systemctl --user stop chat.service"}
        | {"production.health": "http://[::1]:8080/health"},
    ),
    "unit: it runs a script": (
        {
            "a.service": unit("Environment=N=8", start="/bin/bash HERE/go.sh /m.gguf"),
            "go.sh": '/b/llama-server -m "$1" -c $N',
        },
        {"model": "/m.gguf", "args": "-c 8", "production.start": "sudo -n systemctl start a.service"},
    ),
    "unit: it runs a container": (
        {"a.service": unit(start=f"/usr/bin/podman run --rm -v%h/m:/m -p81:8080 -m 4g {IMAGE} -m /m/a.gguf")},
        {"model": "~/m/a.gguf", "image": IMAGE, "containers.engine": "podman", "containers.args": "--memory=4g"}
        | {"server.port": 81, "production.stop": "systemctl --user stop a.service"},
    ),
    "unit: it runs llama-swap": (
        {"a.service": unit(start="/b/llama-swap --config HERE/s.yaml --listen=:9292"), "s.yaml": SWAP},
        {"bin": "/app", "production.url": "http://127.0.0.1:9292/upstream/wren", "production.holds_memory": False}
        | {"production.stop": "sudo -n systemctl stop a.service"},
    ),
    "quadlet: its pod, volume and drop-in": (
        {
            "a.container": "[Container]\nImage=x.image\nPod=p.pod\nVolume=v.volume:/m\nEnvironmentFile=a.env\n"
            "Exec=-m /m/a.gguf -c ${N}\nPodmanArgs=--cpuset-cpus 0-3\nAddDevice=nvidia.com/gpu=1\nAddDevice=/dev/ib0\n"
            "Secret=key,type=env,target=LLAMA_API_KEY\n[Service]\nEnvironment=N=8",
            "a.container.d/x.conf": "[Container]\nShmSize=1g",
            "x.image": f"[Image]\nImage={IMAGE}",
            "p.pod": "[Pod]\nPublishPort=81:8080",
            "v.volume": "[Volume]",
            "a.env": "A='1'",
        },
        {"model": "${VOLUME_SYSTEMD_V}/a.gguf", "args": "-c 8", "server.port": 81, "server.gpu": "1", "image": IMAGE}
        | {"containers.args": "--cpuset-cpus=0-3 --shm-size=1g --device=/dev/ib0", "env.A": "'1'", "env.N": None}
        | {"env.LLAMA_API_KEY": "${LLAMA_API_KEY}"},
    ),
    "swap: macros in macros, remarks and env": (
        {
            "s.yaml": """
                macros: {n: 8, run: "/b/llama-server --port ${PORT} -c ${n}"}
                models:
                  "org/wren:q4":
                    macros: {n: 16}
                    env: [CUDA_VISIBLE_DEVICES=1, "A=${n}"]
                    cmd: |
                      ${run} \\
                      # it's ${off}
                      -m ${env.DIR}/a.gguf -a ${MODEL_ID} --chat-template-kwargs '{"a": "$b"}'
                  speech: {cmd: "whisper-server --port ${PORT} -m /w.bin"}
            """
        },
        {"model": "${DIR}/a.gguf", "server.gpu": "CUDA1", "env.A": "16"}
        | {"args": '-c 16 -a org/wren:q4 --chat-template-kwargs \'{"a": "$b"}\''},
    ),
    "swap: a container, and Windows": (
        {
            "s.yaml": f"models:\n  a:\n    cmd: docker run -p ${{PORT}}:8080 -v /srv:/m {IMAGE} -m /m/a.gguf\n"
            '  b:\n    cmd: C:\\b\\llama-server.exe -m "D:\\my m\\b.gguf" --port ${PORT}'
        },
        {"model": "/srv/a.gguf", "image": IMAGE, "server.port": None, "args": None},
        {"model": "D:\\my m\\b.gguf", "bin": "C:\\b"},
    ),
    "pod: a worker beside the server, and a claim": (
        {
            "p.yaml": pod(
                "args: [-m, /m/a.gguf, --rpc, 'localhost:50052']",
                "volumeMounts: [{name: v, mountPath: /m}]",
                more="    - {image: w, command: [rpc-server]}\n"
                "  volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]",
            )
        },
        {"model": "${VOLUME_C}/a.gguf"} | workers("image.candidate", "w"),
    ),
    "plist: a shell, a folder and variables": (
        {
            "a.plist": plist(
                *("/bin/zsh", "-lc", "cd gguf &amp;&amp; /b/llama-server -m a.gguf -c $N"),
                more="<key>WorkingDirectory</key><string>/srv</string><key>UserName</key><string>llm</string>"
                "<key>EnvironmentVariables</key><dict><key>N</key><string>8</string></dict>",
            )
        },
        {
            "model": "/srv/gguf/a.gguf",
            "args": "-c 8",
            "production.stop": "sudo -n launchctl bootout system HERE/a.plist",
        },
    ),
    "sh: a router whose preset names a worker": (
        {
            "a.sh": "/b/rpc-server -p 50060 &\n/b/llama-server --models-preset p.ini --models-dir /srv",
            "p.ini": "[a]\nmodel = /a\nrpc = 127.0.0.1:50060",
        },
        {"model": None, "router.preset": "p.ini", "router.models_dir": "/srv"} | workers("port", 50060),
    ),
    "sh: its own folder, after a cd to another": (
        {"a.sh": 'DIR=$(dirname "$0")\ncd /srv\n"$DIR/bin/llama-server" -m a.gguf'},
        {"model": "/srv/a.gguf", "bin": "HERE/bin"},
    ),
    "sh: a crontab": ({"crontab": "@reboot cd /b && ./llama-server -m a.gguf"}, {"model": "/b/a.gguf", "bin": "/b"}),
    "sh: pm2": (
        {"a.sh": "pm2 start /b/llama-server --name chat -- -m /m.gguf -c 8"},
        {"model": "/m.gguf", "args": "-c 8"},
    ),
    "sh: source": (
        {"a.sh": f'set -a; . "$(dirname "$0")/.env"; set +a; B=2{SERVE} -c $N', ".env": "N=8\nA=1"},
        {"args": "-c 8", "env.A": "1", "env.B": None},
    ),
}

SCRIPTS = {
    'H=(a b); p=50052; L=\nfor h in "${H[@]}"\ndo\n ssh $h.example /b/rpc-server -H 0.0.0.0 -p $p &\n'
    f" L=${{L:+$L,}}$h.example:$p; p=$((p + 1))\ndone{SERVE} --rpc $L": TWO,
    'start() { local p=$2; ssh "$1" "/b/rpc-server -H 0.0.0.0 -p $p"; }\n'
    f"p=9; start a.example 50052\nstart b.example 50053{TO_TWO} -c $p": TWO | {"args": "-c 9"},
    "P=50052\nssh a.example bash -s <<-EOF &\n\tcd /b; ./rpc-server -H 0.0.0.0 -p $P\n\tEOF\n"
    f"cat <<'END' | ssh -T b.example\nP=50053\n/b/rpc-server -H 0.0.0.0 -p $P\nEND{TO_TWO}": TWO,
    "for i in {0..1}; do CUDA_VISIBLE_DEVICES=$i /b/rpc-server -p 5005$i & done"
    f"{SERVE} --rpc 127.0.0.1:50050,127.0.0.1:50051": workers("gpu", "CUDA0", "CUDA1"),
    f"${{W:-/w/rpc-server}} -p ${{P:-7}} &{SERVE} --rpc 127.0.0.1:${{P:-7}}": workers("bin.candidate", "/w"),
    'main() {\n /b/llama-server -m $M\n}\nM=/late.gguf\nmain "$@"': {"model": "/late.gguf"},
    f'A=(a:1 b:2); IFS=,{SERVE} --rpc "${{A[*]}}" ${{KEY:+--api-key "$KEY"}}': {"args": None}
    | workers("endpoint", "a:1", "b:2"),
    f"\x1b[1mfor\x1b[0m p in 7; do screen -dmS test /b/rpc-server -p $p; done{SERVE} --rpc localhost:7": workers(
        "port", 7
    ),
    "<path>/llama-server -m <model file>": {"bin": "${YOUR_PATH}", "model": "${YOUR_MODEL_FILE}"},
    f"while true; do{SERVE}; sleep 5; done": {"model": "/m.gguf"},
    f"for try in 1 2 3; do{SERVE} && break; done": {"model": "/m.gguf"},
    f"C=8\nwhile getopts c: o; do case $o in c) C=$OPTARG;; esac; done{SERVE} -c $C": {"args": "-c 8"},
    f'C=$1; if [ -z "$C" ]; then C=8; fi; if ! test -f x; then C=0; exit 1; fi{SERVE} -c $C': {"args": "-c 8"},
    f'case "$1" in\n start|up){SERVE} ;;\n *) echo no ;;\nesac': {"model": "/m.gguf"},
    "sudo cp llama-server /b; sudo systemctl stop llama-server; command -v llama-server >/dev/null\n"
    f"sudo docker logs llama-server; /b/llama-server --list-devices; /b/rpc-server --help{SERVE}": {"bin": "/b"},
    ': "${C:=8}"\n"$(which llama-server)" -m /m.gguf -c $C': {"args": "-c ${C:-8}"},
    f'{SERVE} --api-key "<your key>" -r "<end>" -c <n>': {"args": "--api-key ${YOUR_KEY} -r <end> -c ${YOUR_N}"},
    "llama-server -m my\\gguf\\a.gguf \\\n --mmproj my\\p.gguf": {
        "model": r"my\gguf\a.gguf",
        "args": r"--mmproj my\p.gguf",
    },
    f"docker run -d --name chat --restart always --gpus 2 -p 81:8080 --mount type=volume,src=v,dst=/m {IMAGE} "
    "-m /m/a.gguf --lora-scaled /m/l.gguf:0.5 --host 0.0.0.0": {
        "args": "--lora-scaled ${VOLUME_V}/l.gguf:0.5",
        "server.gpu": ["0", "1"],
        "server.address": None,
        "production.stop": "docker stop chat",
        "production.health": "http://127.0.0.1:81/health",
    },
    f"podman run -itd --name kept -p 81:8080 {IMAGE} -m /a.gguf": {"production.start": "podman start kept"},
    f"podman run -d --rm --name gone -p 81:8080 {IMAGE} -m /a.gguf": {"production": None},
    "docker run -v /opt/b:/b -v /srv:/m registry.example/base /b/llama-server -m /m/a.gguf": {
        "bin": "/opt/b",
        "image": None,
        "model": "/srv/a.gguf",
    },
    f"/w/rpc-server &\ndocker run {IMAGE} -m /m --rpc host.docker.internal:50052": workers("bin.candidate", "/w")
    | {"workers.0.host": None, "workers.0.address": "127.0.0.1"},
}
RIGS |= {f"sh: {number}": ({"a.sh": text}, keys) for number, (text, keys) in enumerate(SCRIPTS.items())}


@pytest.mark.parametrize("name", RIGS)
def test_the_rig_that_a_file_means(run, name):
    files, *expected = RIGS[name]
    holds(run(files), *expected)


def test_each_branch_and_each_pass_is_a_rig_of_its_own(run):
    text = f"if x; then export A=1; C=1{SERVE} -c $C; else for C in 2 3; do{SERVE} -c $C; done; fi"
    holds(run({"a.sh": text}), {"args": "-c 1", "env.A": "1"}, *({"args": f"-c {n}", "env.A": None} for n in (2, 3)))


@pytest.mark.parametrize("order", [1, -1])
def test_several_files_make_one_rig_in_any_order(run, order):
    files = {
        "chat.service": unit("EnvironmentFile=/nowhere/chat", start="/nowhere/go.sh"),
        "w.service": unit(start="/b/rpc-server -p 7"),
        "copies/chat": "N=8",
        "copies/go.sh": f"{SERVE} -c $N -t $T --rpc 127.0.0.1:7",
        "chat.service.d/t.conf": "[Service]\nEnvironment=T=2",
    }
    stop = "sudo -n systemctl stop chat.service w.service"
    holds(run(files, *list(files)[::order]), {"args": "-c 8 -t 2", "production.stop": stop} | workers("port", 7))


def test_a_preset_beside_its_router_is_no_rig_of_its_own(run):
    files = {"p.ini": "[a]\nmodel = /a", "a.sh": "/b/llama-server --models-preset /nowhere/p.ini"}
    holds(run(files, *files), {"router.preset": "/nowhere/p.ini"})
    assert "served_model" in run.said


def test_a_later_compose_file_overrides_an_earlier(run):
    later = "services:\n  chat:\n    command: -m /m/b.gguf\n    ports: !override [82:8080]\n    volumes: [/new:/m]"
    files = {"a.yml": compose("ports: [81:8080]", "volumes: [/old:/m]"), "b.yml": later}
    stop = "docker compose -f HERE/a.yml -f HERE/b.yml stop chat"
    holds(run(files, *files), {"model": "/new/b.gguf", "server.port": 82, "production.stop": stop})


def test_yaml_that_was_copied_from_a_page_reads_the_same(run):
    copied = "```yaml\n" + compose("volumes: [/srv:/m]").replace("  ", "\u00a0 ").replace(": ", ":\u00a0") + "```"
    holds(run({"pasted.txt": copied}), {"model": "/srv/a.gguf", "image": IMAGE})


def test_a_file_that_adds_nothing_is_refused(run):
    files = {"a.sh": SERVE, "b.env": "A=1"}
    assert "b.env: no launch was found" in run(files, *files, code=2)


BOMB = "services:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = [
    ("a.sh", f"while read h; do ssh $h /b/rpc-server; done < hosts{SERVE}", "a.sh:1: the loop at line 1"),
    ("a.sh", f"for h in $(cat hosts); do\nssh $h /b/rpc-server; done{SERVE}", "a.sh:2: the loop at line 1"),
    ("a.sh", f"for ((i=0; i<2; i++)); do /b/rpc-server -p $i; done{SERVE}", "the loop"),
    ("a.sh", "for m in /srv/*.gguf; do /b/llama-server -m $m; done", "the loop"),
    ("a.sh", f"for h in a:1 b:2; do ssh ${{h%%:*}} /b/rpc-server; done{SERVE}", "the loop"),
    ("a.sh", "for d in /a /b; do B=$d; [ -x $d ] && break; done; $B/llama-server -m /m", "the loop"),
    ("a.sh", f'case $1 in a) C=1;; *) C=2;; esac; F="-c $C"{SERVE} $F', "C depends on the branch at line 1"),
    ("a.sh", f"C=1; [ -f x ] && C=2{SERVE} -c $C", "C depends on the branch"),
    ("a.sh", f"p=1; for g in 0 1; do /b/rpc-server -p $p & ((p++)); done{SERVE}", "the arithmetic at line 1"),
    ("a.service", unit(start="llama-server -m /m > /log"), "no shell reads this command"),
    ("a.service", unit(start="docker compose up"), "import the compose file itself"),
    ("a.sh", f"pdsh -w a,b /b/rpc-server -H 0.0.0.0{SERVE}", "`pdsh`"),
    ("a.sh", f"/b/rpc-server -p $P &{SERVE} --rpc 127.0.0.1:7", "depends on a variable"),
    ("a.sh", "docker exec c /app/llama-server -m /m", "`docker`"),
    ("a.sh", f"source /nowhere/a.env{SERVE} $FLAGS", "$FLAGS from /nowhere/a.env"),
    ("a.sh", f"{SERVE} $(cat flags)", "flags come from a command"),
    ("a.sh", f"{SERVE} ...", "placeholder"),
    ("a.sh", f"ssh a.example <<EOF{SERVE}", "here-document"),
    ("a.sh", "f() { f; }; f", "nested too deeply"),
    ("a.sh", "for a in {1..60}; do " * 4 + "x; " + "done; " * 4, "more than 256 KiB"),
    ("a.bat", "for %%p in (1 2) do (\n llama-server.exe -m m --port %%p\n)", "the loop at line 1"),
    ("a.bat", "set C=1\nif exist x set C=2\nllama-server.exe -m m -c %C%", "C depends on the branch"),
    ("a.ps1", "foreach ($p in 1, 2) {\n rpc-server.exe -p $p\n}\nllama-server.exe -m m", "the loop at line 1"),
    ("a.service", unit("EnvironmentFile=/nowhere/a"), "a.service:3: it needs the EnvironmentFile /nowhere/a"),
    ("a.service", unit("EnvironmentFile=-/nowhere/a", start="llama-server $OPTS"), "$OPTS from /nowhere/a"),
    ("a.service", unit("  -c 8"), "a.service:3: is no setting"),
    ("a.service", unit("ExecStart=/c/llama-server"), "comes twice"),
    ("a.service", unit("RootDirectory=/x"), "RootDirectory="),
    ("a.service", unit(start="llama-server -m %d/m"), "specifier %d"),
    ("a.service", unit(start="llama-server -c ${N:-8}"), "operator"),
    ("a.service", unit(start="llama-server -m {{ model }}"), "template"),
    ("a.service", unit(start="/nowhere/go.sh"), "go.sh is not read"),
    ("a.container", "[Container]\nImage=x\nPod=p.pod", "it needs p.pod"),
    ("a.kube", "[Kube]\nYaml=p.yaml", "names p.yaml"),
    ("a.yml", compose("env_file: a.env"), "it needs HERE/a.env"),
    ("a.yml", compose("volumes_from: [x]"), "volumes of another container"),
    ("a.yml", compose("entrypoint: /go.sh"), "it needs /go.sh"),
    ("a.yml", compose("image: x"), "a.yml:5: `image` comes twice"),
    ("a.yml", compose("environment: A=1"), "`environment` holds text where a table belongs"),
    ("a.yml", compose(command="['-m /a.gguf']"), "-m shares one argument"),
    ("a.yml", compose(command="-m a.gguf"), "relative"),
    ("a.yml", compose(command="|\n      -m /a\n      # -c 8"), "starts no comment"),
    ("a.yml", compose(command="-m /a --rpc w:50052") + "  w: {image: mine}", "names the container w"),
    ("a.yml", compose("\tports: []"), "a.yml:5: is not valid YAML"),
    ("a.yml", "", "a.yml: is empty"),
    ("a.yml", BOMB, "aliases come to more than"),
    ("a.yml", "jobs:\n  a: llama-server -m /m", "no compose file"),
    ("a.yml", "models:\n  a:\n    cmd: ${run} -m /m", "a.yml:3: `cmd` uses ${run}"),
    ("a.yml", pod("args: [-m, /m]", "envFrom: [{configMapRef: {name: c}}]"), "ConfigMap c"),
    ("a.yml", pod("args: {{ .Values.args }}"), "template"),
    ("a.plist", "<plist><dict>", "not a launchd property list"),
    ("a.plist", "<plist><dict><key>ProgramArguments</key><string>x</string></dict></plist>", "ProgramArguments"),
    ("a.conf", "[program:chat]\ncommand=/b/llama-server -m /m", "supervisord"),
    ("a.ini", "[database]\nname = x", "no launch was found"),
    ("Dockerfile", 'FROM base\nCMD ["llama-server", "-m", "/m"]', "a Dockerfile"),
]


@pytest.mark.parametrize(("name", "text", "message"), REFUSED, ids=[row[2][:30] for row in REFUSED])
def test_what_cannot_be_followed_is_refused_by_name(run, name, text, message):
    assert message in run({name: text}, code=2)


SOUND = [(name, (FIELD / name).read_text()) for name in FIELD_RIGS]
SOUND += [next(iter(files.items())) for files, *_ in RIGS.values()]
BITS = ["", *"'\"\\$%{}[]:,-=#&* \n", "${", "[]", "{}", "~", "null", "- ", "<a>", "done\n", "0"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.sampled_from(SOUND),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 12), st.sampled_from(BITS)), max_size=3),
)
def test_a_damaged_file_gives_toml_that_loads_or_a_refusal(sample, edits):
    name, text = sample
    for place, length, bit in edits:
        at = place * len(text) // 1000
        text = text[:at] + bit + text[at + length :]
    try:
        drafts = importers.read(importers.Files([(Path("/nowhere", name), text)]))
    except importers.Unreadable:
        return
    for draft in drafts:
        assert parse_config(draft.toml("r"), Path("/r.toml")).rig("r").variants
