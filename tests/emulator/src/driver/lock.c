/* The device's lock, and the clock by which a thread sleeps without it. */
#include "device.h"

#include <errno.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <time.h>

enum { TIMER_SLACK_NS = 1000 }; /* the default, 50 microseconds, is longer than a short kernel */

/* Recursive, as a host function that a stream runs may call CUDA. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

int emu_lock(void) {
    return pthread_mutex_lock(&lock);
}

void emu_unlock(int *guard) {
    pthread_mutex_unlock(&lock);
}

/* For a forked child, which lacks the thread that may have held the lock. */
void emu_reset_lock(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

double emu_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

void emu_sleep_until(double time) {
    if (time <= emu_now()) {
        return;
    }
    struct timespec until = {.tv_sec = (time_t)time};
    until.tv_nsec = (long)((time - until.tv_sec) * 1e9);
    pthread_mutex_unlock(&lock);
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NS);
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
        continue;
    }
    pthread_mutex_lock(&lock);
}
