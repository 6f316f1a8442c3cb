/* Preloaded, it gives a real router the fault that FAULT names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is(const char *fault) { return !strcmp(getenv("FAULT"), fault); }

static void on_child(int number, siginfo_t *info, void *context) {
    if (info->si_code == CLD_KILLED) abort();
}

__attribute__((constructor)) static void begin(void) {
    int is_child = getenv("LLAMA_SERVER_ROUTER_PORT") != NULL;
    struct sigaction action = {.sa_sigaction = on_child, .sa_flags = SA_SIGINFO | SA_RESTART};
    if (!is_child && is("fragile")) sigaction(SIGCHLD, &action, NULL);
    if (is_child && is("lingers") && !fork()) {
        for (int descriptor = 0; descriptor < 64; descriptor++) close(descriptor);
        pause();
    }
}

/* The child of second.gguf has the right arguments and reports the right path, but reads another file. */
FILE *fopen(const char *path, const char *mode) {
    if (strstr(path, "/second.gguf") && is("other-weights")) path = getenv("MODEL");
    return ((typeof(&fopen))dlsym(RTLD_NEXT, "fopen"))(path, mode);
}

/* A child has its parent's sockets from fork to exec. Here that moment lasts until the next child starts. */
static pid_t holder;

int listen(int socket, int backlog) {
    if (is("slow-to-exec") && !getenv("LLAMA_SERVER_ROUTER_PORT") && !(holder = fork())) pause();
    if (holder) usleep(200000);
    return ((typeof(&listen))dlsym(RTLD_NEXT, "listen"))(socket, backlog);
}

int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
    if (holder) kill(holder, SIGKILL), holder = 0;
    for (char **word = (char **)argv; *word; word++)
        if (is("confused") && !strcmp(*word, "--model")) word[1] = getenv("MODEL");
    return ((typeof(&posix_spawn))dlsym(RTLD_NEXT, "posix_spawn"))(pid, path, actions, attributes, argv, envp);
}
