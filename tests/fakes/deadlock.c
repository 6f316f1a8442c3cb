/* Preloaded into llama-server: the handler of SIGTERM never gets its lock.
 *
 * That is what happens when the signal interrupts the thread that holds the lock, which cannot be timed from outside.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

int pthread_mutex_lock(pthread_mutex_t *mutex) {
    static int (*real)(pthread_mutex_t *);
    if (!real) real = dlsym(RTLD_NEXT, "pthread_mutex_lock");

    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    int is_in_handler = sigismember(&blocked, SIGTERM) && !sigismember(&blocked, SIGUSR1);
    while (is_in_handler && gettid() == getpid()) sleep(60);
    return real(mutex);
}
