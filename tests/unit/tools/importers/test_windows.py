"""Batch files, PowerShell and Windows services. Each text is made up, and is only ever read."""

import shlex
import textwrap
import tomllib
from pathlib import Path

import pytest

from pytest_rig.tools import importers

LAUNCH = r"C:\b\llama-server.exe -m D:\m\a.gguf -c 8"
EXPECTED = {"bin": r"C:\b", "model": r"D:\m\a.gguf", "args": ["-c", "8"]}


def rigs_of(files):
    """Import texts, given by their file names. Return the tables, with `bin` at the top and `args` as a list."""
    texts = [(Path("/nowhere", name), textwrap.dedent(text).lstrip("\n")) for name, text in files.items()]
    rigs = []
    for draft in importers.read(importers.Files(texts)):
        rig = tomllib.loads(draft.toml("r"))["rigs"]["r"]
        args = rig.get("args", [])
        rig["args"] = args.split() if isinstance(args, str) else args
        rig["bin"] = rig["variants"]["candidate"]["bin"]
        rigs.append(rig)
    return rigs


def assert_reads_as(name, text, **differences):
    (rig,) = rigs_of({name: text})
    expected = EXPECTED | differences
    assert {key: rig.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    "text",
    [
        f"start /affinity FF00 /b /wait {LAUNCH}",
        f'start "llama-server" /high /node 1 /affinity 0xF {LAUNCH}',
        f'start /min "" {LAUNCH}',
        r'start "" "C:\b\llama-server.exe" -m D:\m\a.gguf -c 8',
        r'start "Chat server" /D "C:\b" llama-server.exe -m D:\m\a.gguf -c 8',
        r"start /DD:\m C:\b\llama-server.exe -m a.gguf -c 8",
        f"start llama-server /b {LAUNCH}",
        'cd /d "C:\\b\\" && llama-server.exe -m "D:\\m\\a.gguf" -c 8',
        "D:\ncd \\m\nC:\\b\\llama-server.exe -m a.gguf -c 8",
        f'start "chat" cmd /k {LAUNCH}',
        r'start "chat" cmd.exe /s /k "cd /d C:\b && llama-server.exe -m "D:\m\a.gguf" -c 8"',
        r'cmd /c ""C:\b\llama-server.exe" -m "D:\m\a.gguf" -c 8"',
        f'powershell -NoProfile -Command "& {LAUNCH}"',
        f"start http://localhost:8080\ntimeout /t 5 >nul\n{LAUNCH}",
        'set "B=C:\\b" & set "M=D:\\m"\n"%B%\\llama-server.exe" -m "%M%\\a.gguf" -c 8',
        "set F=a.bin.x\nset /a C=2*3\nset /a C+=2\nC:\\b\\llama-server.exe -m D:\\m\\%F:~0,1%.%F:A.BIN.X=gguf% -c %C%",
        "pushd C:\\b\npushd E:\\x\npopd\nllama-server.exe -m D:\\m\\a.gguf ^\n -c 8",
        f'if not exist "C:\\b (x)" (\n echo It is 5" away ^(sorry^)\n exit /b 1\n) else (\n {LAUNCH}\n)',
        f"if exist D:\\m\\a.gguf {LAUNCH}",
        f"cd C:\\b || exit /b 1\nwhere x >nul || (echo no & goto :eof)\n{LAUNCH}",
        'set M=big\nset C=1\nif /i "%M%"=="BIG" (set C=8) else (set C=4)\n' + LAUNCH.replace("8", "%C%"),
        'set C=%1\nif "%C%"=="" set C=8\n' + LAUNCH.replace("8", "%C%"),
        "set C=8\ngoto run\nset C=4\n:run\n" + LAUNCH.replace("8", "%C%") + "\ngoto run",
        "call :size 8\n" + LAUNCH.replace("8", "%C%") + "\nexit /b\n:size\nset C=%~1\ngoto :eof",
        "goto main\n:run\n" + LAUNCH.replace("8", "%C%") + "\nexit /b\n:main\nset C=8\ngoto run",
        f"for /f %%i in ('date /t') do set STAMP=%%i\n{LAUNCH} > %STAMP%.log",
        f'sc create Chat start= auto binPath= "{LAUNCH}"',
        r"""schtasks /create /tn Chat /sc onstart /tr "'C:\b\llama-server.exe' -m D:\m\a.gguf -c 8" """,
        r"shawl add --name chat --cwd D:\m -- C:\b\llama-server.exe -m a.gguf -c 8",
        f"nssm install Chat {LAUNCH}\nnssm start Chat",
        'nssm install Chat C:\\b\\llama-server.exe\nnssm set chat AppParameters "-m a.gguf -c 8"\n'
        "nssm set Chat AppDirectory D:\\m",
    ],
)
def test_forms_of_a_batch_file(text):
    assert_reads_as("a.bat", text)


def test_start_with_continued_lines_and_a_draft_model():
    text = r"""
        @echo off
        set CUDA_DEVICE_ORDER=PCI_BUS_ID
        start /affinity F0 /b /wait C:\b\llama-server.exe ^
          -m D:\m\a.gguf ^
          -md D:\m\d.gguf --temp 1.0^
          -c 8 --port 81
    """
    args = ["-md", r"D:\m\d.gguf", "--temp", "1.0", "-c", "8"]
    assert_reads_as("a.bat", text, args=args, server={"port": 81}, env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})


def test_the_scripts_own_folder_is_not_moved_by_cd():
    assert_reads_as("a.bat", "cd /d D:\\m\n%~dp0bin\\llama-server.exe -m a.gguf -c 8", bin=r".\bin")
    assert_reads_as("a.ps1", "cd D:\\m\n& $PSScriptRoot\\bin\\llama-server.exe -m a.gguf -c 8", bin=r".\bin")
    assert_reads_as("a.bat", 'start "" /D "%~dp0" llama-server.exe -m a.gguf -c 8', bin=".", model=r".\a.gguf")


def test_each_entry_of_a_menu_is_a_rig():
    text = r"""
        :menu
        set /p CHOICE=Which?
        if "%CHOICE%"=="1" goto small
        if "%CHOICE%"=="2" goto large
        goto menu
        :small
        set GGML_X=1
        llama-server.exe -m small.gguf
        goto end
        :large
        llama-server.exe -m large.gguf
        :end
    """
    rigs = rigs_of({"a.bat": text})
    assert [(rig["model"], rig.get("env")) for rig in rigs] == [("small.gguf", {"GGML_X": "1"}), ("large.gguf", None)]


def test_nssm_is_read_from_all_its_commands():
    text = r"""
        set NAME=Rank
        set NSSM=C:\tools\nssm.exe
        net session >nul 2>&1
        if %errorLevel% neq 0 (
            exit /b 1
        )
        "%NSSM%" remove %NAME% confirm >nul 2>&1
        "%NSSM%" install %NAME% "C:\b\llama-server.exe"
        "%NSSM%" set %NAME% AppParameters -m "D:\my models\a.gguf" --port 81 --rerank
        "%NSSM%" set %NAME% AppEnvironmentExtra GGML_A=1 GGML_B=2
        "%NSSM%" set %NAME% AppEnvironmentExtra -GGML_B
        "%NSSM%" set %NAME% AppStderr C:\logs\rank.log
    """
    differences = {"model": r"D:\my models\a.gguf", "args": ["--rerank"], "server": {"port": 81}}
    assert_reads_as("a.bat", text, **differences, env={"GGML_A": "1"})


@pytest.mark.parametrize(
    "text",
    [
        "$Base = 'D:\\m'\n$Exe = Join-Path C:\\b 'llama-server.exe'\n$Model = Join-Path $Base 'a.gguf'\n"
        "$Options = @(\n '-m', $Model, # it's the model\n '-c', '8'\n)\n"
        "Start-Process -FilePath $Exe -ArgumentList $Options -NoNewWindow",
        r"& (Join-Path -ChildPath llama-server.exe -Path C:\b\) -m (Join-Path D:\ m a.gguf) -c (2 * 4)",
        r'C:\b\llama-server.exe -m "$(Join-Path "D:\m" "a.gguf")" -c 8 2>&1 | Tee-Object log.txt',
        "$d = Split-Path -Parent 'D:\\m\\x'\n$m = $d + '\\a' +\n '.gguf'\nC:\\b\\llama-server.exe -m $m -c 8",
        "$m = [IO.Path]::Combine('D:\\m', 'a.gguf')\n$a = '-m {0} -c {1}' -f $m, 8\nstart C:\\b\\llama-server.exe $a",
        "$m = (Resolve-Path D:\\m\\a.gguf).Path\n$p = Start-Process C:\\b\\llama-server.exe -Arg -m,$m,-c,8 -PassThru",
        "$a = '-m', 'a.gguf'\n$a += '-c'\n$a += 8\n$s = @{\n FilePath = 'C:\\b\\llama-server.exe'; Wait = $true\n"
        " ArgumentList = $a -join ' '\n}\n$s.WorkingDirectory = 'D:\\m'\nStart-Process @s",
        "$all = @{ small = @{ Model = 'D:\\m\\a.gguf'; Size = 8 } }\n$c = $all['small']\n"
        'C:\\b\\llama-server.exe -m $c.Model -c "$($c.Size)"',
        "[CmdletBinding()]\nparam(\n [ValidateSet('a', 'b')][string]$Name = 'a',\n [int]$Size = 8,\n [switch]$Lock\n)\n"
        "$a = @('-m', \"D:\\m\\$Name.gguf\", '-c', $Size)\n"
        "if ($Lock) { $a += '--mlock' }\n& C:\\b\\llama-server.exe @a",
        "$n = 'b'\nswitch ($n) {\n 'a' { $c = 4 }\n 'b' { $c = 8; break }\n default { $c = 2 }\n}\n"
        + LAUNCH.replace("8", "$c"),
        "$big = $true\n$c = if ($big) { 8 } else { 4 }\n" + LAUNCH.replace("8", "$c"),
        "$a = [System.Collections.Generic.List[string]]::new()\n$a.Add('-m'); [void]$a.Add('D:\\m\\a.gguf')\n"
        "$a.AddRange(@('-c', '8'))\n& 'C:\\b\\llama-server.exe' $a",
        "function Start-Chat([int]$Size = 4) {\n " + LAUNCH.replace("8", "$Size") + "\n}\nStart-Chat -Size 8",
        f"if (-not (Test-Path D:\\m)) {{\n throw 'No.'\n}}\ntry {{ {LAUNCH} }}\ncatch {{ exit 1 }}",
        f"$when = Get-Date -Format 'yyyy'\nwhile ($true) {{\n {LAUNCH}\n Start-Sleep 5\n}}",
        f"$line = @'\n{LAUNCH}\n'@\nInvoke-Expression $line",
        r'"C:\b\llama-server.exe" -m D:\m\a.gguf -c 8',
        f"cmd /c '{LAUNCH}'",
        "$exe, $size = 'C:\\b\\llama-server.exe', 8\nNew-Variable M 'D:\\m\\a.gguf'\n& $exe -m $M -c $size",
        f"New-Service -Name Chat -BinaryPathName '{LAUNCH}'",
        r"$a=New-ScheduledTaskAction -Execute C:\b\llama-server.exe -Argument '-m a.gguf -c 8' -WorkingDirectory D:\m",
        "$nssm = (Get-Command nssm).Source\n& $nssm install Chat C:\\b\\llama-server.exe\n"
        "& $nssm set Chat AppParameters '-m D:\\m\\a.gguf -c 8'",
    ],
)
def test_forms_of_a_powershell_script(text):
    assert_reads_as("a.ps1", text)


def test_powershells_environment_is_apart_from_its_variables():
    text = r"""
        $Size = 8
        $env:SIZE = 4
        $env:GGML_KEY = (Get-Content key.txt).Trim()
        [Environment]::SetEnvironmentVariable('GGML_A', '1', 'Process')
        Set-Item Env:GGML_B 2
        C:\b\llama-server.exe -m D:\m\a.gguf -c $Size -ts 3,1
    """
    env = {"SIZE": "4", "GGML_KEY": "${GGML_KEY}", "GGML_A": "1", "GGML_B": "2"}
    assert_reads_as("a.ps1", text, args=shlex.split("-c 8 -ts 3,1"), env=env)


WINSW = r"""
    <!-- The chat server -->
    <service>
      <id>chat</id>
      <env name="GGML_DIR" value="D:\m"/>
      <executable>C:\b\llama-server.exe</executable>
      <arguments>-m "%GGML_DIR%\a.gguf"
        -c 8</arguments>
    </service>
"""
TASK = r"""
    <?xml version="1.0" encoding="UTF-16"?>
    <Task version="1.2" xmlns="urn:example:task"><Actions><Exec>
      <Command>"C:\b\llama-server.exe"</Command>
      <Arguments>-m a.gguf -c 8</Arguments>
      <WorkingDirectory>D:\m</WorkingDirectory>
    </Exec></Actions></Task>
"""


def test_the_xml_of_a_service():
    assert_reads_as("chat.xml", WINSW, env={"GGML_DIR": r"D:\m"})
    assert_reads_as("task.xml", TASK)


@pytest.mark.parametrize(
    "files",
    [
        {"a.bat": "call %~dp0config.cmd\n" + LAUNCH.replace("8", "%C%"), "config.cmd": "set C=8"},
        {"a.ps1": ". $PSScriptRoot\\config.ps1\n" + LAUNCH.replace("8", "$C"), "config.ps1": "$C = 8"},
        {"a.bat": "pwsh -File Run.ps1 -Size 8", "Run.ps1": "param($Size = 4)\n" + LAUNCH.replace("8", "$Size")},
        {"a.bat": "nssm install Chat C:\\x\\run.bat 8", "run.bat": LAUNCH.replace("8", "%1")},
    ],
)
def test_a_script_that_another_one_runs_is_read_in_its_own_language(files):
    (rig,) = rigs_of(files)
    assert {key: rig[key] for key in EXPECTED} == EXPECTED


USES_C = {"a.bat": "\n" + LAUNCH.replace("8", "%C%"), "a.ps1": "\n" + LAUNCH.replace("8", "$C")}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.bat", "set C=1\necho %C%\nif exist x (set C=2)", "C depends on the branch at line 3"),
        ("a.bat", "set C=1\nif exist x set C=%C%0", "C depends on the branch"),
        ("a.bat", "set C=1\nif errorlevel 2 goto run\nset C=2\n:run", "C depends on the branch at line 4"),
        ("a.bat", "for /f %%i in (size.txt) do set C=%%i", "the loop at line 1"),
        ("a.bat", "set /a C=%NUMBER_OF_PROCESSORS%/2", "`set /a` at line 1"),
        ("a.bat", "set C=%TIME:~0,2%", "`%TIME:...%` at line 1"),
        ("a.bat", "if exist x (", "a.bat:1: a ( is never closed"),
        ("a.bat", "nssm install Chat C:\\b\\llama-server.exe", "NSSM's program or its AppParameters"),
        ("a.bat", f"nssm install Chat {LAUNCH}\nnssm set Chat AppParameters -m b", "NSSM is given a second value"),
        ("a.bat", f"{LAUNCH} ^\n REM -t 4 ^\n --jinja", "a comment inside a continued command"),
        ("a.bat", f"psexec \\\\far {LAUNCH}", "`psexec`"),
        ("a.ps1", "$C = $env:SIZE ?? 8", "`??`"),
        ("a.bat", "servy-cli install --name=chat --path=llama-server.exe", "Servy"),
        ("a.bat", "powershell -EncodedCommand AAAA", "-EncodedCommand"),
        ("a.ps1", "$C = Read-Host 'Size'", "`Read-Host` at line 1"),
        ("a.ps1", "$C = Get-ChildItem *.txt | Select-Object -First 1", "`Get-ChildItem` at line 1"),
        ("a.ps1", "$C = (Get-CimInstance Win32_Processor).NumberOfCores", "`Get-CimInstance`"),
        ("a.ps1", "$C = [math]::Floor(8.5)", "`[math]::Floor`"),
        ("a.ps1", "$C = '9' -replace '9', '8'", "`-replace`"),
        ("a.ps1", "$C = '8'.PadLeft(2)", "`.PadLeft()`"),
        ("a.ps1", "$C = 7\n$C++", "the change of $C"),
        ("a.ps1", "$C = 4\nif (Test-Path x) { $C = 8 }", "$C depends on the branch at line 2"),
        ("a.ps1", "$C = if (Test-Path x) { 8 } else { 4 }", "`if`"),
        ("a.ps1", "1, 2 | ForEach-Object { $C = $_ }", "the loop at line 1"),
        ("a.ps1", "Set-Location (Get-Content folder.txt)", "`Get-Content`"),
        ("a.ps1", f"Invoke-Command -ComputerName far {{ {LAUNCH} }}", "the script block of `Invoke-Command`"),
        ("a.ps1", "$C = @(1,", "a ( is never closed"),
    ],
)
def test_what_cannot_be_worked_out_is_refused_with_its_cause(name, text, message):
    with pytest.raises(importers.Unreadable) as refusal:
        rigs_of({name: text + USES_C[name]})
    assert message in str(refusal.value)
