/* Preloaded, it makes llama.cpp as slow on a tiny model as it is on a large one. slow_rig.py sets its variables.

   Only a process that has PACED_MODEL among its arguments is paced. It holds the file PACED_CARD as a large model holds a
   card, so a second one runs out of memory, and it adds its program's name to that file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

/* As in llama.h. */
struct batch {
    int32_t n_tokens;
    int32_t *token;
    float *embd;
    int32_t *pos;
    int32_t *n_seq_id;
    int32_t **seq_id;
    int8_t *logits;
};

static int is_paced;

static double setting(const char *name) {
    return getenv(name) ? atof(getenv(name)) : 0;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void sleep_until(double moment) {
    struct timespec time = {(time_t) moment, (long) ((moment - (time_t) moment) * 1e9)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL) == EINTR) {}
}

__attribute__((constructor)) static void look_for_the_model(int argc, char **argv) {
    const char *model = getenv("PACED_MODEL");
    if (!model || strstr(argv[0], "fit-params")) return; /* that tool loads no weights */
    for (int i = 1; i < argc; i++) is_paced |= !strcmp(argv[i], model);
}

void llama_backend_init(void) {
    static int has_booted;
    void (*init)(void) = dlsym(RTLD_NEXT, "llama_backend_init");
    init();
    if (!is_paced || has_booted++) return;

    int card = open(getenv("PACED_CARD"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (card < 0 || flock(card, LOCK_EX | LOCK_NB)) {
        fprintf(stderr, "allocating 20000.00 MiB on device 0: cudaMalloc failed: out of memory\n");
        _exit(1);
    }
    dprintf(card, "%s\n", getenv("PACED_NAME") ? getenv("PACED_NAME") : program_invocation_short_name);
    double began = now();
    for (int percent = 1; percent <= 100; percent++) {
        sleep_until(began + setting("PACED_BOOT") * percent / 100);
        fputs(percent < 100 ? "." : ".\n", stderr); /* as llama.cpp shows that it loads */
    }
}

/* A batch takes as long as one token's decode, or as the prefill of all its tokens if that is longer. */
static double seconds_for(struct batch batch) {
    double prefill = batch.n_tokens / (setting("PACED_PREFILL") * (1 - setting("PACED_PREFILL_LOSS")));
    double decode = 1 / setting("PACED_DECODE");
    if (batch.pos && batch.pos[batch.n_tokens - 1] > setting("PACED_DEEP")) decode /= 1 - setting("PACED_DEEP_LOSS");
    return prefill > decode ? prefill : decode;
}

int32_t llama_decode(void *context, struct batch batch) {
    static double ended;
    int32_t (*decode)(void *, struct batch) = dlsym(RTLD_NEXT, "llama_decode");
    if (!is_paced || batch.n_tokens < 1) return decode(context, batch);

    double began = now();
    double seconds = seconds_for(batch);
    if (began - ended < 0.25 / setting("PACED_DECODE")) began = ended; /* the sampling between two tokens counts too */
    int32_t status = decode(context, batch);
    ended = now() > began + seconds ? now() : began + seconds;
    sleep_until(ended);
    return status;
}
