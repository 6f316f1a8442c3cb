/* Preloaded, it makes llama-server lose something with each request. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

static void *volatile kept;

static int is(const char *fault) {
    const char *chosen = getenv("FAULT");
    return chosen && !strcmp(chosen, fault);
}

/* The server makes a sampler for each request. */
void *llama_sampler_chain_init(char params) {
    static int requests;
    void *(*real)(char) = dlsym(RTLD_NEXT, "llama_sampler_chain_init");
    requests++;
    if (is("memory")) kept = memset(malloc(256 << 10), 1, 256 << 10);
    if (is("pool") && requests == 10) kept = memset(malloc(40 << 20), 1, 40 << 20);
    if (is("files") && requests % 4 == 0) open("/dev/null", O_RDONLY);
    if (is("crash") && requests == 30) abort();
    return real(params);
}
