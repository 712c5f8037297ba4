/* Follows a target round a radar with the filter in tracker.py, which says how to build this. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "track.h"

enum { STEPS = 100000 };

static _Alignas(64) char scratch[TRACK_SCRATCH_BYTES];
static float truth[STEPS][2], readings[STEPS][2], estimates[STEPS][2];

/* Uniform, with a standard deviation of 1. */
static double noise(void) { return sqrt(12) * (rand() / (double)RAND_MAX - 0.5); }

static double squared_error(int n, double x, double y) {
    return pow(x - truth[n][0], 2) + pow(y - truth[n][1], 2);
}

int main(void) {
    const float seconds = 0.1f;
    for (int n = 0; n < STEPS; n++) {
        double angle = 0.01 * seconds * n, x = 1000 * cos(angle), y = 600 * sin(angle);
        truth[n][0] = x, truth[n][1] = y;
        readings[n][0] = hypot(x, y) + 2 * noise();
        readings[n][1] = atan2(y, x) + 0.005 * noise();
    }

    float mean[4] = {readings[0][0]}, covariance[16] = {0};
    for (int n = 0; n < 4; n++) covariance[5 * n] = 100;
    clock_t start = clock();
    for (int n = 0; n < STEPS; n++) {
        int status = track(mean, covariance, readings[n], &seconds, scratch);
        if (status) return fprintf(stderr, "track returned %d\n", status), 1;
        estimates[n][0] = mean[0], estimates[n][1] = mean[1];
    }
    double elapsed = (double)(clock() - start) / CLOCKS_PER_SEC;

    double raw = 0, filtered = 0;
    for (int n = 0; n < STEPS; n++) {
        double range = readings[n][0], bearing = readings[n][1];
        raw += squared_error(n, range * cos(bearing), range * sin(bearing));
        filtered += squared_error(n, estimates[n][0], estimates[n][1]);
    }
    printf("error of the readings: %.2f m\n", sqrt(raw / STEPS));
    printf("error of the filter:   %.2f m\n", sqrt(filtered / STEPS));
    printf("time for a call:       %.0f ns\n", 1e9 * elapsed / STEPS);
}
