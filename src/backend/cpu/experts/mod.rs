//! The mixture-of-experts block. Rows are grouped by expert, so that a step reads each expert's weights once.

mod routing;
#[cfg(test)]
mod tests;

use self::routing::{Partition, Route, Routing};
use super::gemm::{Linear, LinearInput};
use super::row_ops::{add_in_place, add_scaled, apply_gated_activation};
use super::{AlignedBuffer, CpuBackend};
use crate::backend::{ExpertLayer, ExpertShape};

/// The routes that are computed at a time, unless one expert has more. The limit keeps their intermediate values in
/// the last-level cache, and the workspace small.
const MAX_PARTITION_ROUTES: usize = 512;

/// The buffers hold one [`Partition`], with a row per route.
pub struct ExpertWorkspace {
    shape: ExpertShape,
    routing: Routing,
    gathered: LinearInput,
    gate_up: [AlignedBuffer; 2],
    gated: LinearInput,
    expert_outputs: AlignedBuffer,
}

impl ExpertWorkspace {
    pub fn new(shape: ExpertShape) -> Self {
        Self {
            shape,
            routing: Routing::default(),
            gathered: LinearInput::default(),
            gate_up: Default::default(),
            gated: LinearInput::default(),
            expert_outputs: AlignedBuffer::default(),
        }
    }

    /// An upper bound on the size of the buffers after steps of up to `max_rows` rows.
    pub fn estimate_bytes(shape: ExpertShape, max_rows: usize) -> usize {
        // The quantized form of a row is smaller than its `f32` values.
        let route_floats = 2 * shape.hidden_size + 4 * shape.intermediate_size;
        size_of::<f32>() * route_floats * max_rows.max(MAX_PARTITION_ROUTES)
    }

    /// Implements [`Backend::apply_experts`](crate::backend::Backend::apply_experts).
    pub fn apply_experts(
        &mut self,
        cpu: &CpuBackend,
        layer: &ExpertLayer<CpuBackend>,
        router_logits: &[f32],
        input: &mut LinearInput,
        output: &mut AlignedBuffer,
    ) {
        self.routing.route_rows(cpu, self.shape, layer.weighting, router_logits);
        let output = output.resize(router_logits.len() / self.shape.expert_count * self.shape.hidden_size);
        for partition in self.routing.list_partitions(MAX_PARTITION_ROUTES) {
            let rows = (&self.routing.sorted_rows[partition.sorted_indices.clone()], &partition.groups[..]);
            let products = layer.gate_up.iter().map(|(matrices, _)| matrices).zip(&mut self.gate_up);
            Linear::multiply_gathered(cpu, input, rows, &mut self.gathered, products);
            self.apply_gates(cpu, layer, &partition);
            layer.down[0].0.multiply_input(cpu, &mut self.gated, &mut self.expert_outputs);
            self.accumulate_outputs(cpu, layer, &partition, output);
        }
    }

    /// Computes `gated` from `gate_up`.
    fn apply_gates(&mut self, cpu: &CpuBackend, layer: &ExpertLayer<CpuBackend>, partition: &Partition) {
        let (isa, ExpertShape { active_count, intermediate_size: width, .. }) = (cpu.isa, self.shape);
        let (Routing { routes, sorted_rows, .. }, [gates, ups]) = (&self.routing, &mut self.gate_up);
        let (activation, parts) = (layer.activation, layer.gate_up);
        let rows = (gates.chunks_exact_mut(width).zip(ups.chunks_exact_mut(width)))
            .zip(self.gated.resize_grouped(&partition.groups, width).chunks_exact_mut(width))
            .zip(partition.sorted_indices.clone());
        cpu.for_each(rows, |(((gate, up), gated), sorted_index)| {
            let row_routes = &routes[sorted_rows[sorted_index] * active_count..][..active_count];
            let route = &row_routes[row_routes.partition_point(|route| route.sorted_index < sorted_index)];
            for (values, (_, biases)) in [&mut *gate, &mut *up].into_iter().zip(parts) {
                if route.input_weight != 1.0 {
                    values.iter_mut().for_each(|value| *value *= route.input_weight);
                }
                if let Some(biases) = biases {
                    add_in_place(isa, values, &biases[route.expert * width..][..width]);
                }
            }
            apply_gated_activation(isa, activation, gate, up, gated);
        });
    }

    /// Adds the weighted `expert_outputs` to `output`, `[row][hidden_size]`, which the first partition initializes.
    fn accumulate_outputs(
        &self,
        cpu: &CpuBackend,
        layer: &ExpertLayer<CpuBackend>,
        Partition { sorted_indices, .. }: &Partition,
        output: &mut [f32],
    ) {
        let (isa, ExpertShape { active_count, hidden_size: width, .. }) = (cpu.isa, self.shape);
        let (biases, output_scales) = (layer.down[0].1.as_ref(), layer.output_scales);
        let rows = output.chunks_exact_mut(width).zip(self.routing.routes.chunks_exact(active_count));
        cpu.for_each(rows, |(sums, routes)| {
            if sorted_indices.start == 0 {
                sums.fill(0.0);
            }
            for &Route { expert, output_weight, sorted_index, .. } in routes {
                if sorted_indices.contains(&sorted_index) {
                    let weight = output_weight * output_scales.map_or(1.0, |scales| scales[expert]);
                    let values =
                        &self.expert_outputs[(sorted_index - sorted_indices.start) * width..][..width];
                    add_scaled(isa, sums, values, weight, 1.0);
                    if let Some(biases) = biases {
                        add_scaled(isa, sums, &biases[expert * width..][..width], weight, 1.0);
                    }
                }
            }
        });
    }
}
