/* Casts standard input to standard output, so that a kernel built for another processor can run under an emulator.
 * Usage: cast_driver PATH FROM TO. Exits with 3 if a result is not finite. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cast.h"

int main(int argc, char **argv) {
    static char source[1 << 22], target[1 << 24];
    const struct wc_path *const *path = wc_paths();
    while (argc == 4 && *path && strcmp((*path)->name, argv[1])) path++;
    if (argc != 4 || !*path) return 2;
    int from = atoi(argv[2]), to = atoi(argv[3]);
    size_t count = fread(source, wc_format_size[from], sizeof source / 4, stdin);
    int not_finite = wc_convert(*path, source, from, target, to, count);
    fwrite(target, wc_format_size[to], count, stdout);
    return not_finite ? 3 : 0;
}
