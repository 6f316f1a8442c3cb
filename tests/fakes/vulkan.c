/* A stand-in for the Vulkan loader, with the three calls that list devices. REVERSED=1 turns their order round. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct header { uint32_t type; struct header *next; };
struct device { const char *name; uint32_t kind, driver, bus; };

static struct device devices[] = {
    {"Intel Graphics", 1, 6, 0x00},
    {"RTX 3060", 2, 4, 0x02},
    {"RTX 5060 Ti through NVK", 2, 24, 0x01},
    {"RTX 5060 Ti", 2, 4, 0x01},
    {"llvmpipe", 4, 13, 0xff},
};
enum { COUNT = sizeof devices / sizeof *devices };

int vkCreateInstance(void *request, void *allocator, void **instance) {
    *instance = devices;
    return 0;
}

int vkEnumeratePhysicalDevices(void *instance, uint32_t *count, struct device **found) {
    *count = COUNT;
    for (int i = 0; i < COUNT; i++) found[i] = &devices[getenv("REVERSED") ? COUNT - 1 - i : i];
    return 0;
}

void vkGetPhysicalDeviceProperties2(struct device *device, struct header *structure) {
    for (; structure; structure = structure->next) {
        uint32_t *fields = (uint32_t *)(structure + 1);
        if (structure->type == 1000059001) {
            fields[4] = device->kind;
            strcpy((char *)&fields[5], device->name);
        }
        if (structure->type == 1000071004) fields[0] = device->bus; /* as its UUID */
        if (structure->type == 1000196000) fields[0] = device->driver;
        if (structure->type == 1000212000) fields[1] = device->bus;
    }
}
