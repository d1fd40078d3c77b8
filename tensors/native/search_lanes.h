/* search.c includes this once for each instruction set. Each of a vector's LANES lanes works on a group of its own,
 * so the arithmetic, and with it the result, is the same at any width. The names are those of groups.py. */
#ifndef vector
#define vector NAMED(vector)
#define mask NAMED(mask)
#define groups NAMED(groups)
#define choice NAMED(choice)
#define sums NAMED(sums)
#define all NAMED(all)
#define where NAMED(where)
#define least NAMED(least)
#define most NAMED(most)
#define magnitude NAMED(magnitude)
#define inverse NAMED(inverse)
#define snap NAMED(snap)
#define level_of NAMED(level_of)
#define carried NAMED(carried)
#define load NAMED(load)
#define round_groups NAMED(round_groups)
#define with_scale NAMED(with_scale)
#define with_offset NAMED(with_offset)
#define first_guess NAMED(first_guess)
#define refit NAMED(refit)
#define pick NAMED(pick)
#endif

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));

struct groups {
    vector *targets, *ones, *importance, *levels; /* One for each column. */
    vector low, high, ones_ones, units[2], inverse_units[2];
};

struct choice {
    vector scale_code, offset_code, scale, offset;
};

struct sums {
    vector error, rest_levels, rest_ones, levels_levels, levels_ones;
};

INLINE vector all(float value) { return value - (vector){0}; }
INLINE vector where(mask is, vector yes, vector no) { return (vector)((is & (mask)yes) | (~is & (mask)no)); }
INLINE vector magnitude(vector x) { return (vector)((mask)x & INT32_MAX); }
INLINE vector inverse(vector x) { return where(magnitude(x) > 0x1p-100f, 1 / x, all(0)); }
#ifdef X86
INLINE vector least(vector a, vector b) { return X86(min)(a, b); }
INLINE vector most(vector a, vector b) { return X86(max)(a, b); }
#else
INLINE vector least(vector a, vector b) { return where(a < b, a, b); }
INLINE vector most(vector a, vector b) { return where(a > b, a, b); }
#endif

INLINE vector snap(const struct numbers *numbers, vector x) {
    x = least(most(x, all(numbers->low)), all(numbers->high));
    vector step = all(numbers->least_step);
    if (numbers->precision) step = most((vector)((mask)x & 0x7f800000) * numbers->precision, step);
    vector large = step * 0x1.8p23f;
    return (x + large) - large;
}

INLINE vector level_of(const struct numbers *codes, const float *table, vector x) {
    if (!table) return snap(codes, x);
#if LANES == 16 /* A binary search, with the table in a register. */
    vector levels = _mm512_loadu_ps(table);
    vector below = _mm512_permutexvar_ps(_mm512_setr_epi32(0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14), levels);
    vector borders = (below + levels) * 0.5f;
    __m512i index = _mm512_setzero_si512();
    for (int step = TABLE / 2; step; step /= 2) {
        __m512i next = _mm512_add_epi32(index, _mm512_set1_epi32(step));
        index = _mm512_mask_mov_epi32(index, _mm512_cmp_ps_mask(x, _mm512_permutexvar_ps(next, borders), _CMP_GT_OQ), next);
    }
    return _mm512_permutexvar_ps(index, levels);
#else
    vector level = all(table[0]);
    for (int i = 1; i < TABLE; i++) level = where(x > (table[i - 1] + table[i]) * 0.5f, all(table[i]), level);
    return level;
#endif
}

/* What the columns before `column` pass on to it. The nearest come last, so that the others need not wait for them. */
INLINE vector carried(const struct job *job, const vector *values, size_t column) {
    const float *shares = row_of(&job->feedback, column);
    vector parts[4] = {{0}};
    size_t at = 0;
    for (; at + 4 < column; at += 4)
        for (int i = 0; i < 4; i++) parts[i] += values[at + i] * shares[at + i];
    vector sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    for (; at < column; at++) sum += values[at] * shares[at];
    return sum;
}

/* Lanes beyond the last group repeat it. */
INLINE void load(const struct job *job, size_t first, struct groups *g) {
    size_t size = job->weights.columns, last = job->weights.rows - 1;
    float *restrict weights = (float *)g->levels, *restrict importance = (float *)g->importance;
    int is_shared = job->importance.rows == 1;
    for (size_t lane = 0; lane < LANES; lane++) {
        size_t group = first + lane < last ? first + lane : last;
        const float *own = row_of(&job->weights, group), *worth = row_of(&job->importance, group % job->importance.rows);
        for (size_t at = 0; at < size; at++) weights[at * LANES + lane] = own[at];
        for (size_t at = 0; !is_shared && at < size; at++) importance[at * LANES + lane] = worth[at];
        for (int i = 0; i < 2; i++) g->units[i][lane] = row_of(&job->units, i)[group];
    }
    g->low = g->high = g->ones_ones = all(0);
    for (size_t at = 0; at < size; at++) {
        g->low = least(g->low, g->levels[at]);
        g->high = most(g->high, g->levels[at]);
    }
    for (size_t at = 0; at < size; at++) {
        if (is_shared) g->importance[at] = all(row_of(&job->importance, 0)[at]);
        g->targets[at] = job->feedback.rows ? g->levels[at] + carried(job, g->levels, at) : g->levels[at];
        g->ones_ones += g->importance[at] * g->ones[at] * g->ones[at];
    }
    for (int i = 0; i < 2; i++) g->inverse_units[i] = inverse(g->units[i]);
}

INLINE struct sums round_groups(const struct job *job, const struct groups *g, const struct choice *c, int has_offset) {
    const struct numbers codes = job->codes;
    const float *table = job->table.rows ? row_of(&job->table, 0) : NULL;
    const int has_feedback = job->feedback.rows > 0;
    const vector *targets = g->targets, *ones = g->ones, *importance = g->importance;
    vector *restrict levels = g->levels, scale = c->scale, offset = c->offset, steps = inverse(scale);
    struct sums s = {{0}};
    for (size_t at = 0, size = job->weights.columns; at < size; at++) {
        vector target = has_offset ? targets[at] + offset * ones[at] : targets[at], level;
        if (has_feedback) {
            vector carry = carried(job, levels, at);
            levels[at] = level_of(&codes, table, target * steps - carry);
            level = levels[at] + carry;
        } else {
            levels[at] = level = level_of(&codes, table, target * steps);
        }
        vector rest = target - scale * level;
        vector weighted_rest = importance[at] * rest, weighted_level = importance[at] * level;
        s.error += weighted_rest * rest;
        s.rest_levels += weighted_rest * level;
        s.levels_levels += weighted_level * level;
        if (has_offset) {
            s.rest_ones += weighted_rest * ones[at];
            s.levels_ones += weighted_level * ones[at];
        }
    }
    return s;
}

INLINE struct choice with_scale(const struct job *job, const struct groups *g, vector wanted) {
    vector code = snap(&job->scales, wanted * g->inverse_units[0]);
    return (struct choice){code, all(0), code * g->units[0], all(0)};
}

INLINE struct choice with_offset(const struct job *job, const struct groups *g, struct choice c, vector wanted) {
    int is_zero_point = job->offset_kind == ZERO_POINT;
    c.offset_code = snap(&job->offsets, wanted * (is_zero_point ? inverse(c.scale) : g->inverse_units[1]));
    c.offset = c.offset_code * (is_zero_point ? c.scale : g->units[1]);
    return c;
}

INLINE struct choice first_guess(const struct job *job, const struct groups *g, float bottom, float top) {
    if (job->offset_kind) {
        struct choice c = with_scale(job, g, (g->high - g->low) * (1 / (top - bottom)));
        return with_offset(job, g, c, (c.scale * (bottom + top) - (g->low + g->high)) * 0.5f);
    }
    mask is_flipped = (g->high > -g->low) & -job->is_signed;
    vector by_bottom = where(is_flipped, g->high, g->low) * (1 / bottom);
    vector by_top = where(is_flipped, g->low, g->high) * (1 / top);
    return with_scale(job, g, where(magnitude(by_bottom) >= magnitude(by_top), by_bottom, by_top));
}

INLINE struct choice pick(mask is, struct choice yes, struct choice no) {
    return (struct choice){where(is, yes.scale_code, no.scale_code), where(is, yes.offset_code, no.offset_code),
                           where(is, yes.scale, no.scale), where(is, yes.offset, no.offset)};
}

/* The scale and offset that fit the same levels best. It lowers s->error by what they gain. */
INLINE struct choice refit(const struct job *job, const struct groups *g, struct choice start, struct sums *s) {
    vector per_one = inverse(g->ones_ones), mean_level = s->levels_ones * per_one;
    vector spread = s->levels_levels - mean_level * s->levels_ones;
    vector wanted = (s->rest_levels - mean_level * s->rest_ones) * inverse(spread);
    wanted = least(most(wanted, -MOST_GROWTH * magnitude(start.scale)), MOST_GROWTH * magnitude(start.scale));
    struct choice c = with_scale(job, g, start.scale + where(spread > s->levels_levels * 1e-5f, wanted, all(0)));
    vector growth = c.scale - start.scale;
    if (job->offset_kind) c = with_offset(job, g, c, start.offset + (growth * mean_level - s->rest_ones * per_one));
    vector shift = c.offset - start.offset;
    vector change = growth * (growth * s->levels_levels - 2 * s->rest_levels) +
                    shift * (shift * g->ones_ones + 2 * (s->rest_ones - growth * s->levels_ones));
    s->error += least(change, all(0));
    return pick(change < 0, c, start);
}

TARGET static void NAMED(search)(const struct job *job, vector *memory) {
    size_t size = job->weights.columns, count = job->weights.rows, trials = job->trials.rows;
    struct groups g = {memory, memory + size, memory + 2 * size, memory + 3 * size};
    for (size_t at = 0; at < size; at++) g.levels[at] = all(1);
    for (size_t at = 0; at < size; at++) g.ones[at] = job->feedback.rows ? 1 + carried(job, g.levels, at) : all(1);
    for (size_t first = 0; first < count; first += LANES) {
        load(job, first, &g);
        struct choice best = {{0}}, best_start = {{0}};
        vector least_error = all(0);
        for (size_t trial = 0; trial < trials + job->polishes; trial++) {
            const float *ends = row_of(&job->trials, trial < trials ? trial : 0);
            struct choice start = trial < trials ? first_guess(job, &g, ends[0], ends[1]) : best;
            struct sums s = job->offset_kind ? round_groups(job, &g, &start, 1) : round_groups(job, &g, &start, 0);
            struct choice c = job->refits ? refit(job, &g, start, &s) : start;
            mask is_better = (s.error < least_error) | -(trial == 0);
            least_error = where(is_better, s.error, least_error);
            best = pick(is_better, c, best);
            best_start = pick(is_better, start, best_start);
        }
        round_groups(job, &g, job->feedback.rows ? &best_start : &best, 1);
        for (size_t lane = 0; lane < LANES && first + lane < count; lane++) {
            float *levels = row_of(&job->levels, first + lane);
            for (size_t at = 0; at < size; at++) levels[at] = ((const float *)g.levels)[at * LANES + lane];
            row_of(&job->found, 0)[first + lane] = best.scale_code[lane];
            row_of(&job->found, 1)[first + lane] = best.offset_code[lane];
        }
    }
}

#undef LANES
#undef TARGET
#undef NAMED
#undef X86
