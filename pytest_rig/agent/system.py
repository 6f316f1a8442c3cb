"""All that the agent needs of its host's system. Each system is a package with these names, chosen here."""

import sys

if sys.platform == "win32":
    from .windows import shell
    from .windows.children import Child, Container, find_image, kill_children, remove_container
    from .windows.filelocks import (
        SCRATCH_PARENT,
        STATE_DIR,
        open_private,
        open_shared,
        read_at,
        remove_while_open,
        sync_folder,
        try_lock,
        unlock_and_close,
        write_at,
    )
    from .windows.guardian import Guardian
    from .windows.host import (
        CONVENTIONS,
        EXIT_SIGNALS,
        INHERITED_VARIABLES,
        aliases,
        boot_id,
        cpu_model,
        forward_slashes,
        is_this_boot,
        platform_facts,
        prepare_process,
        user,
    )
    from .windows.memory import AmdMemory, HostMemory, amd_gpus
    from .windows.pe import defined_symbols
    from .windows.tcp import bind_as_a_server, deadlocked_servers, running_programs, unread_on
else:
    from os import pread as read_at
    from os import pwrite as write_at
    from os import unlink as remove_while_open

    from .linux import shell
    from .linux.children import Child, kill_children
    from .linux.containers import Container, find_image, remove_container
    from .linux.filelocks import (
        SCRATCH_PARENT,
        STATE_DIR,
        open_private,
        open_shared,
        sync_folder,
        try_lock,
        unlock_and_close,
    )
    from .linux.guardian import Guardian
    from .linux.host import (
        CONVENTIONS,
        EXIT_SIGNALS,
        INHERITED_VARIABLES,
        aliases,
        defined_symbols,
        forward_slashes,
        platform_facts,
        prepare_process,
        user,
    )
    from .linux.memory import AmdMemory, HostMemory, amd_gpus
    from .linux.procfs import boot_id, cpu_model, is_this_boot, unread_on
    from .linux.running import deadlocked_servers, running_programs
    from .linux.tcp import bind_as_a_server
