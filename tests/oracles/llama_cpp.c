/* llama.cpp's own answers, for many files in one process. Each request is a line,
 * "COMMAND CONTEXT FLASH_ATTENTION YARN_BETA_FAST PATH", and then a count and that many bytes.
 * A tab and an adapter's path may follow the model's.
 * Each reply is a count and that many bytes; a count of -1 means that loading failed.
 * L: ids in, logits out. T: text in, ids out. E: the ids at which generation ends. G: ids in, 32 greedy ids out. */
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void reply(const void *data, int64_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    if (size > 0) fwrite(data, 1, size, stdout);
    fflush(stdout);
}

static struct llama_context *start(struct llama_model *model, int length, int flash, float beta_fast) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = length;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.yarn_beta_fast = beta_fast;
    return llama_init_from_model(model, settings);
}

static void logits(struct llama_context *context, llama_token *ids, int count, int vocabulary) {
    struct llama_batch batch = llama_batch_get_one(ids, count);
    batch.logits = malloc(count);
    for (int i = 0; i < count; i++) batch.logits[i] = 1;
    int failed = llama_decode(context, batch);
    reply(failed ? NULL : llama_get_logits(context), failed ? -1 : (int64_t)count * vocabulary * 4);
    free(batch.logits);
}

static void greedy(struct llama_context *context, llama_token *ids, int count) {
    llama_token next[32];
    struct llama_sampler *sampler = llama_sampler_init_greedy();
    for (int i = 0; i < 32; ids = next + i++, count = 1) {
        llama_decode(context, llama_batch_get_one(ids, count));
        next[i] = llama_sampler_sample(sampler, context, -1);
    }
    reply(next, sizeof next);
    llama_sampler_free(sampler);
}

int main(void) {
    static char path[4096], input[1 << 20];
    static llama_token ids[1 << 20];
    static ggml_backend_dev_t no_devices[] = {NULL};
    char command;
    int length, flash;
    float beta_fast;
    int64_t size;
    llama_log_set(log_errors, NULL);
    while (scanf("%c %d %d %f %4095[^\n]", &command, &length, &flash, &beta_fast, path) == 5 && getchar() &&
           fread(&size, 8, 1, stdin)) {
        int runs = command == 'L' || command == 'G';
        if (fread(runs ? (void *)ids : input, 1, size, stdin) != (size_t)size) return 1;
        char *adapter_path = strchr(path, '\t');
        if (adapter_path) *adapter_path++ = 0;
        struct llama_model_params settings = llama_model_default_params();
        settings.devices = no_devices;
        settings.vocab_only = !runs;
        struct llama_model *model = llama_model_load_from_file(path, settings);
        struct llama_context *context = model && runs ? start(model, length, flash, beta_fast) : NULL;
        const struct llama_vocab *vocab = model ? llama_model_get_vocab(model) : NULL;
        struct llama_adapter_lora *adapter = context && adapter_path ? llama_adapter_lora_init(model, adapter_path) : NULL;
        if (adapter) llama_set_adapters_lora(context, &adapter, 1, &(float){1});
        if (!model || (runs && !context) || (adapter_path && !adapter)) {
            reply(NULL, -1);
        } else if (command == 'L') {
            logits(context, ids, size / 4, llama_vocab_n_tokens(vocab));
        } else if (command == 'G') {
            greedy(context, ids, size / 4);
        } else if (command == 'T') {
            reply(ids, 4 * llama_tokenize(vocab, input, size, ids, 1 << 20, true, true));
        } else {
            int count = 0;
            for (llama_token id = 0; id < llama_vocab_n_tokens(vocab); id++)
                if (llama_vocab_is_eog(vocab, id)) ids[count++] = id;
            reply(ids, 4 * count);
        }
        if (context) llama_free(context);
        if (model) llama_model_free(model);
    }
    return 0;
}
