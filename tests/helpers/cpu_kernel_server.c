/* Runs the CPU kernels for `remote_kernels.py`, in a program that a sanitiser or an emulator can
 * watch. It reads calls from stdin, and writes back each one's status and arrays. */
#include <stdio.h>

#include "kernels.c"

#define KERNEL(name) {#name, name}
static const struct {
    const char *name;
    void *function;
} KERNELS[] = {
    KERNEL(pack),     KERNEL(linear),       KERNEL(attend),
    KERNEL(activate), KERNEL(add_and_norm), KERNEL(rotate_and_cache),
    KERNEL(recur),    KERNEL(normalisers),  KERNEL(sample),
    KERNEL(attend_bidirectional), KERNEL(resize_height), KERNEL(resize_width), KERNEL(cut_tiles),
};
enum { INTEGER, REAL, ARRAY };

static void receive(void *into, size_t bytes) {
    if (fread(into, 1, bytes, stdin) != bytes) exit(0);
}

/* x86-64 and ARM pass doubles in registers of their own, so one signature serves every kernel. */
#define EIGHT(x, at) \
    x[at], x[at + 1], x[at + 2], x[at + 3], x[at + 4], x[at + 5], x[at + 6], x[at + 7]

int main(void) {
    for (;;) {
        char name[32];
        int64_t count, words[24] = {0}, sizes[24] = {0}, is_array[24] = {0}, used = 0,
                       reals_used = 0;
        double reals[8] = {0};
        receive(name, sizeof name);
        receive(&count, 8);
        while (count--) {
            int64_t kind;
            receive(&kind, 8);
            receive(kind == REAL ? (void *)&reals[reals_used++] : &words[used++], 8);
            if (kind != ARRAY) continue;
            int64_t last = used - 1;
            is_array[last] = 1;
            sizes[last] = words[last];
            words[last] = (int64_t)malloc(sizes[last]); /* with not a byte to spare */
            receive((void *)words[last], sizes[last]);
        }
        int kernel = 0;
        while (strcmp(KERNELS[kernel].name, name)) kernel++;
        Status (*function)() = KERNELS[kernel].function;
        int64_t status =
            function(EIGHT(words, 0), EIGHT(words, 8), EIGHT(words, 16), EIGHT(reals, 0));
        fwrite(&status, 8, 1, stdout);
        for (int i = 0; i < used; i++) {
            if (!is_array[i]) continue;
            fwrite((void *)words[i], 1, sizes[i], stdout);
            free((void *)words[i]);
        }
        fflush(stdout);
    }
}
