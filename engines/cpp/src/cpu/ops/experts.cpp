#include <algorithm>
#include <cmath>
#include <span>

#include "cpu/elementwise.h"
#include "cpu/ops/mlp.h"
#include "cpu/ops/routing.h"

namespace weightcast {
namespace {

// Each expert runs once on all of its tokens, so that its weights are read once for the batch.
class ExpertsOp final : public CpuOp {
 public:
  ExpertsOp(const Experts& part, Workspace& space)
      : part_(part), space_(space), dim_(part.router.logits.weight.columns) {}

  bool mixes_tokens() const override { return false; }

  void run(const Step& step, const float* x, float* out) override {
    const size_t tokens = step.tokens;
    Scratch scratch(space_);
    const auto routed = scratch.rows(tokens * part_.active, dim_), shared = scratch.rows(tokens, dim_);
    const auto shared_gate = scratch.results(part_.shared_gate, tokens);
    std::vector<Route> routes = route(x, tokens, shared_gate.data);
    std::vector<MlpCall> calls = assign_rows(routes, routed);
    if (part_.shared) calls.push_back({*part_.shared, shared.data, tokens, shared.data});
    const auto routes_of = [&](size_t token) { return std::span(routes).subspan(token * part_.active, part_.active); };
    const bool weighs_inputs = part_.router.weighs_inputs;

    space_.for_each(tokens, [&](size_t token) {
      for (const Route& each : routes_of(token)) {
        copy_normed(part_.routed_norm, x + token * dim_, routed[each.row]);
        if (weighs_inputs) scale_by(each.pick.weight, routed[each.row], dim_);
      }
      if (part_.shared) copy_normed(part_.shared_norm, x + token * dim_, shared[token]);
    });
    run_mlps(space_, calls);
    space_.for_each(tokens, [&](size_t token) {
      float* total = out + token * dim_;
      std::fill_n(total, dim_, 0.f);
      for (const Route& each : routes_of(token))
        add_scaled(weighs_inputs ? 1 : each.pick.weight, routed[each.row], total, dim_);
      normalize_each(part_.routed_out_norm, total, dim_);
      if (!part_.shared) return;
      if (part_.has_shared_gate) scale_by(sigmoid(*shared_gate[token]), shared[token], dim_);
      normalize_each(part_.shared_out_norm, shared[token], dim_);
      add_scaled(1, shared[token], total, dim_);
    });
  }

 private:
  struct Route {
    Pick pick;
    size_t row;  // among the inputs of all experts
  };

  void copy_normed(const OptionalNorm& norm, const float* x, float* out) const {
    std::copy_n(x, dim_, out);
    normalize_each(norm, out, dim_);
  }

  // Gives [tokens, active].
  std::vector<Route> route(const float* x, size_t tokens, float* shared_gate) {
    const Router& router = part_.router;
    Scratch scratch(space_);
    const auto normed = scratch.rows(tokens, dim_), logits = scratch.results(router.logits, tokens);
    if (router.norm) {
      space_.for_each(tokens, [&](size_t token) {
        normalize(*router.norm, x + token * dim_, normed[token]);
        scale_by(1 / std::sqrt(float(dim_)), normed[token], dim_);
      });
    }
    space_.matmul.run({{router.logits, router.norm ? normed.data : x, tokens, logits.data},
                       {part_.shared_gate, x, tokens, shared_gate}});
    std::vector<Route> routes;
    for (size_t token = 0; token < tokens; ++token)
      for (const Pick& pick : pick_experts(space_.kernels, part_, logits[token])) routes.push_back({pick, 0});
    return routes;
  }

  // Gives each expert consecutive rows, and returns the calls that turn those into their results.
  std::vector<MlpCall> assign_rows(std::vector<Route>& routes, Strided<float> rows) const {
    std::vector<size_t> counts(part_.count), next_row(part_.count);
    for (const Route& each : routes) ++counts[each.pick.expert];
    std::vector<MlpCall> calls;
    for (size_t expert = 0, first = 0; expert < part_.count; first += counts[expert++]) {
      next_row[expert] = first;
      if (counts[expert]) calls.push_back({part_.routed[expert], rows[first], counts[expert], rows[first]});
    }
    for (Route& each : routes) each.row = next_row[each.pick.expert]++;
    return calls;
  }

  const Experts& part_;
  Workspace& space_;
  size_t dim_;
};

}  // namespace

std::unique_ptr<CpuOp> make_op(const Experts& part, Workspace& space, size_t) {
  return std::make_unique<ExpertsOp>(part, space);
}

}  // namespace weightcast
