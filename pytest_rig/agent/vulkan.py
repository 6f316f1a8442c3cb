"""A program that prints the host's Vulkan devices as JSON, in the order by which ggml numbers them.

That order is the Vulkan loader's. It is neither NVML's nor that of the PCI addresses, and variables change it. So
this file's text is run as a process of its own, in the environment of the process that is to use the devices.
It opens no device, and so takes none of a card's memory.
"""

from __future__ import annotations

import ctypes
import json
import struct
import sys
from typing import Any

# Values of VkStructureType, from vulkan_core.h.
_APPLICATION_INFO = 0
_INSTANCE_CREATE_INFO = 1
_PROPERTIES_2 = 1000059001
_ID_PROPERTIES = 1000071004
_DRIVER_PROPERTIES = 1000196000
_PCI_BUS_INFO_PROPERTIES = 1000212000

_VERSION_1_2 = (1 << 22) | (2 << 12)
_KINDS = {1: "integrated", 2: "discrete", 3: "virtual", 4: "cpu"}
"""By VkPhysicalDeviceType."""
_HEADER = "IP"
"""Every structure begins with its type, and a pointer to the next structure in a chain."""
_FIELDS_START = struct.calcsize(_HEADER)


def _structure(kind: int, chained: ctypes.Array[ctypes.c_char] | None = None) -> ctypes.Array[ctypes.c_char]:
    """Return a zeroed structure of this VkStructureType, with more room than any that we use needs."""
    buffer = ctypes.create_string_buffer(4096)
    struct.pack_into(_HEADER, buffer, 0, kind, 0 if chained is None else ctypes.addressof(chained))
    return buffer


def _create_instance(loader: ctypes.CDLL) -> ctypes.c_void_p:
    """Return a VkInstance. Raises OSError if there can be none, as on a host with no Vulkan driver."""
    application = _structure(_APPLICATION_INFO)
    struct.pack_into("PIPII", application, _FIELDS_START, 0, 0, 0, 0, _VERSION_1_2)  # apiVersion is the last field
    request = _structure(_INSTANCE_CREATE_INFO)
    struct.pack_into("IP", request, _FIELDS_START, 0, ctypes.addressof(application))  # flags, pApplicationInfo
    instance = ctypes.c_void_p()
    result = loader.vkCreateInstance(request, None, ctypes.byref(instance))
    if result != 0:
        raise OSError(f"vkCreateInstance returned {result}")
    return instance


def _describe(loader: ctypes.CDLL, device: ctypes.c_void_p) -> dict[str, Any]:
    """Return a device's name, kind, UUID, PCI address and VkDriverId. A driver leaves zeros for what it lacks."""
    pci = _structure(_PCI_BUS_INFO_PROPERTIES)
    driver = _structure(_DRIVER_PROPERTIES, chained=pci)
    identity = _structure(_ID_PROPERTIES, chained=driver)
    properties = _structure(_PROPERTIES_2, chained=identity)
    loader.vkGetPhysicalDeviceProperties2(device, properties)

    kind, name = struct.unpack_from("16xI256s", properties, _FIELDS_START)
    (uuid,) = struct.unpack_from("16s", identity, _FIELDS_START)
    (driver_id,) = struct.unpack_from("I", driver, _FIELDS_START)
    domain, bus, slot, function = struct.unpack_from("4I", pci, _FIELDS_START)
    return {
        "name": name.partition(b"\0")[0].decode(errors="replace"),
        "kind": _KINDS.get(kind, "other"),
        "uuid": uuid.hex(),
        "pci": f"{domain:04x}:{bus:02x}:{slot:02x}.{function}",
        "driver": driver_id,
    }


def list_devices() -> list[dict[str, Any]]:
    """Return every physical device, software ones too, since they also take a number."""
    loader = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    instance = _create_instance(loader)
    handles = (ctypes.c_void_p * 256)()
    count = ctypes.c_uint32(len(handles))
    result = loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    if result != 0:
        raise OSError(f"vkEnumeratePhysicalDevices returned {result}")
    return [_describe(loader, ctypes.c_void_p(handle)) for handle in handles[: count.value]]


if __name__ == "__main__":
    print(f"\nvulkan devices: {json.dumps(list_devices())}", flush=True)
