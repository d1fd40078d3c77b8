// consumer MODEL TEXT: prints the id of the likeliest next token.
#include <weightcast/engine.h>

#include <cstdio>

#include "sampler.h"  // as the manual's example spells it

int main(int, char** argv) {
  weightcast::Engine engine(argv[1]);
  std::printf("%d\n", weightcast::Sampler(0, 1, 0).sample(engine.session.feed(engine.tokenizer.encode(argv[2]))));
}
