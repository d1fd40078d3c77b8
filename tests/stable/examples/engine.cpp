#include "engine.h"
#include "sampler.h"

weightcast::Engine engine("model.yalm");  // throws weightcast::Error
auto logits = engine.session.feed(engine.tokenizer.encode("The quick brown fox"));
std::string next = engine.tokenizer.bytes(weightcast::Sampler(0, 1, 0).sample(logits));
