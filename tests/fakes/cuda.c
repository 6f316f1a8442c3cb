/* Stands in for libcuda on a host with two cards, of which CUDA takes the one in the second slot for the faster. */
#include <stdlib.h>
#include <string.h>

#ifndef INIT_RESULT
#define INIT_RESULT 0
#endif

int cuInit(unsigned flags) { return INIT_RESULT; }

int cuDeviceGetCount(int *count) {
    *count = 2;
    return 0;
}

int cuDeviceGet(int *device, int number) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    *device = order && !strcmp(order, "PCI_BUS_ID") ? number : 1 - number;
    return 0;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
    memset(uuid, device ? 0xbb : 0xaa, 16);
    return 0;
}
