// The example is two includes and three statements. Its headers come first here, so that the rest can stand in main.
#include "engine.h"
#include "sampler.h"

#include <cstdio>

int main() {
#include "examples/engine.cpp"
    std::fwrite(next.data(), 1, next.size(), stdout);
}
