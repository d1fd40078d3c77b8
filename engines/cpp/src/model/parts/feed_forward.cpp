#include "model/parts/feed_forward.h"

#include "base/error.h"

namespace weightcast {
namespace {

void bind_router(Router& router, Binder& binder, size_t dim, size_t count, size_t active) {
  const size_t group_size = count / router.groups;
  if (active > count) fail(active, " of ", count, " experts are active");
  if (count % router.groups || (router.groups > 1 && group_size < 2))
    fail(count, " experts do not make ", router.groups, " equal groups of two or more");
  if (router.active_groups > router.groups || active > router.active_groups * group_size)
    fail(active, " experts cannot come from ", router.active_groups, " of ", router.groups, " groups");
  router.norm = bound(router.norm, binder, "mlp.router_norm", dim);
  router.logits = binder.linear("mlp.router", count, dim, router.bias, Binder::Precision::kExact);
  if (router.has_selection_bias) router.selection_bias = binder.floats("mlp.selection", "bias", {count});
  if (router.has_expert_scales) router.expert_scales = binder.floats("mlp.expert_scales", "weight", {count});
}

}  // namespace

void Mlp::bind(Binder& binder, size_t dim, const std::string& module) {
  if (gated) gate = binder.linear(module + ".gate", width, dim, bias);
  up = binder.linear(module + ".up", width, dim, bias);
  down = binder.linear(module + ".down", dim, width, bias);
}

void Experts::bind(Binder& binder, size_t dim) {
  if (!shared && (has_shared_gate || branch_norm)) fail("there is a gate or a norm for a missing shared expert");
  bind_router(router, binder, dim, count, active);
  routed.assign(count, form);
  const auto share_out = [&](Linear Mlp::* member, const char* module, size_t rows, size_t columns) {
    std::vector<Linear> layers = binder.linears(module, count, rows, columns, form.bias);
    for (size_t index = 0; index < count; ++index) routed[index].*member = std::move(layers[index]);
  };
  if (form.gated) share_out(&Mlp::gate, "mlp.experts.gate", form.width, dim);
  share_out(&Mlp::up, "mlp.experts.up", form.width, dim);
  share_out(&Mlp::down, "mlp.experts.down", dim, form.width);

  if (shared) shared->bind(binder, dim, "mlp.shared");
  if (has_shared_gate) shared_gate = binder.linear("mlp.shared_gate", 1, dim, false, Binder::Precision::kExact);
  shared_norm = bound(branch_norm, binder, "mlp.shared_norm", dim);
  shared_out_norm = bound(branch_norm, binder, "mlp.shared_out_norm", dim);
  routed_norm = bound(branch_norm, binder, "mlp.routed_norm", dim);
  routed_out_norm = bound(branch_norm, binder, "mlp.routed_out_norm", dim);
}

void LayerInputGate::bind(Binder& binder, size_t dim) {
  gate = binder.linear("input.gate", width, dim);
  out = binder.linear("input.out", dim, width);
}

}  // namespace weightcast
