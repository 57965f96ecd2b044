//! Assigns each model's layers to devices, and sizes the KV cache for the memory that remains.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::backend::{CacheCapacity, Device, DeviceError, DeviceMemory, MemoryEstimate, MemoryInfo};
use crate::engine::{CacheFootprint, CacheRequirement, KvCacheConfig, MEGABYTE};
use crate::error::Error;
use crate::model::ModelFile;

/// Consecutive layers of a model on one device.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub device: Device,
    pub layers: Range<usize>,
}

/// The memory allocations of a run. Sizes are summed over all devices.
#[derive(Clone, Debug, Default)]
pub struct MemoryPlan {
    pub weight_bytes: usize,
    pub kv_cache: KvCacheConfig,
    pub cache_bytes: usize,
    /// The smallest cache that fits the largest request.
    pub min_cache_bytes: usize,
    /// In tokens.
    pub max_context_length: usize,
    /// Per model, in layer order.
    pub placements: Vec<Vec<Placement>>,
    /// The devices that have the memory for [`MemoryEstimate::expanded_weight_bytes`].
    pub expanded_devices: Vec<Device>,
}

/// The memory that the layers assigned to one device require.
#[derive(Clone, Copy)]
struct DeviceUsage {
    info: MemoryInfo,
    estimate: MemoryEstimate,
    /// Of the layers on the device.
    footprint: CacheFootprint,
}

impl DeviceUsage {
    fn count_overhead_bytes(self) -> usize {
        self.info.reserved_bytes + self.estimate.workspace_bytes
    }

    /// The bytes that remain for the KV cache; negative if the weights do not fit.
    fn count_free_bytes(self) -> i128 {
        self.info.available_bytes as i128 - (self.estimate.weight_bytes + self.count_overhead_bytes()) as i128
    }

    fn has_layers(self) -> bool {
        self.footprint.page_bytes + self.footprint.state_bytes > 0
    }

    fn can_fit(self, capacity: CacheCapacity) -> bool {
        self.count_free_bytes() >= self.footprint.count_bytes(capacity) as i128
    }
}

/// Opens a device for planning. `None` if it does not exist or cannot be used.
pub type OpenDevice<'a> = &'a dyn Fn(Device) -> Result<Option<Box<dyn DeviceMemory>>, Error>;

struct Planner<'a> {
    open_device: OpenDevice<'a>,
    min_capacity: CacheCapacity,
    devices: BTreeMap<Device, (Box<dyn DeviceMemory>, DeviceUsage)>,
}

/// `devices` has each model's resolved device, and `sequence_lengths` the sequences that the largest request
/// needs in the cache together. `cache_mb` is an upper bound, and is clamped to the available memory.
pub fn plan_memory(
    models: &[ModelFile],
    devices: &[Device],
    sequence_lengths: &[usize],
    cache_mb: Option<usize>,
    open_device: OpenDevice,
) -> Result<MemoryPlan, Error> {
    let mut plan = MemoryPlan {
        max_context_length: sequence_lengths.iter().copied().max().unwrap_or(0),
        ..MemoryPlan::default()
    };
    if models.is_empty() {
        return Ok(plan);
    }
    let requirement = CacheRequirement::new(sequence_lengths);
    let mut planner = Planner { open_device, min_capacity: requirement.minimum, devices: BTreeMap::new() };
    plan.placements = planner.place_models(models, devices)?;

    check_cache_limit(models, sequence_lengths, cache_mb)?;
    let footprint = CacheFootprint::from_models(models.iter().map(|model| &model.config));
    let requested_bytes = cache_mb.map_or(usize::MAX, |megabytes| megabytes.saturating_mul(MEGABYTE));
    let requested = requirement.fit_capacity(footprint, requested_bytes);
    // Every model gets the same capacity, so that is the minimum over all devices.
    let mut capacity = requested;
    for (&device, &(_, usage)) in planner.devices.iter().filter(|(_, (_, usage))| usage.has_layers()) {
        let share =
            if cache_mb.is_some() { usage.info.max_cache_share } else { usage.info.default_cache_share };
        let get_budget = |free_bytes: usize| (free_bytes as f64 * share) as usize;
        let fit_capacity = |free_bytes| requirement.fit_capacity(usage.footprint, get_budget(free_bytes));
        let (mut free_bytes, expanded_bytes) =
            (usage.count_free_bytes() as usize, usage.estimate.expanded_weight_bytes);
        // Weights are expanded only if the cache keeps half of the size that would otherwise fit, or all of `requested`.
        let required_bytes = usage.footprint.count_bytes(requested.intersect(fit_capacity(free_bytes / 2)));
        if expanded_bytes > 0 && get_budget(free_bytes.saturating_sub(expanded_bytes)) >= required_bytes {
            plan.expanded_devices.push(device);
            plan.weight_bytes += expanded_bytes;
            free_bytes -= expanded_bytes;
        }
        plan.weight_bytes += usage.estimate.weight_bytes;
        capacity = capacity.intersect(fit_capacity(free_bytes));
    }
    let kv_cache = KvCacheConfig { footprint, requirement, capacity };
    let (cache_bytes, min_cache_bytes) = (kv_cache.count_bytes(), footprint.count_bytes(requirement.minimum));
    Ok(MemoryPlan { kv_cache, cache_bytes, min_cache_bytes, ..plan })
}

/// Fails if sequences of `sequence_lengths` need more than `cache_mb`. The result does not depend on free memory.
pub fn check_cache_limit(
    models: &[ModelFile],
    sequence_lengths: &[usize],
    cache_mb: Option<usize>,
) -> Result<(), Error> {
    let Some(megabytes) = cache_mb else { return Ok(()) };
    let footprint = CacheFootprint::from_models(models.iter().map(|model| &model.config));
    Ok(CacheRequirement::new(sequence_lengths).check_budget(footprint, megabytes.saturating_mul(MEGABYTE))?)
}

impl Planner<'_> {
    /// Models that fit on their own device are placed first, so that a split model cannot displace them.
    fn place_models(
        &mut self,
        models: &[ModelFile],
        devices: &[Device],
    ) -> Result<Vec<Vec<Placement>>, Error> {
        let mut placements = Vec::new();
        for (model, &device) in models.iter().zip(devices) {
            placements.push(self.try_place_model(model, &[device])?);
        }
        let split_models = models.iter().zip(devices).zip(placements);
        split_models
            .map(|((model, &device), placement)| {
                placement.map_or_else(|| self.split_model(model, device), Ok)
            })
            .collect()
    }

    /// Splits `model` over the minimum number of consecutive GPUs, starting at `device`.
    fn split_model(&mut self, model: &ModelFile, device: Device) -> Result<Vec<Placement>, Error> {
        let mut devices = vec![device];
        while let Some(&Device::Cuda(ordinal)) = devices.last()
            && model.config.can_split_layers()
            && devices.len() < model.config.layers.len()
            && self.add_device(Device::Cuda(ordinal + 1))?
        {
            devices.push(Device::Cuda(ordinal + 1));
            if let Some(placements) = self.try_place_model(model, &devices)? {
                return Ok(placements);
            }
        }
        let usage = self.compute_usage(model, &Placement { device, layers: 0..model.config.layers.len() })?;
        let required = [
            usage.estimate.weight_bytes,
            usage.footprint.count_bytes(self.min_capacity),
            usage.count_overhead_bytes(),
        ];
        let [weight_mb, cache_mb, overhead_mb] = required.map(|bytes| bytes.div_ceil(MEGABYTE));
        let available_mb = usage.info.available_bytes / MEGABYTE;
        Err(DeviceError::InsufficientMemory { device, weight_mb, cache_mb, overhead_mb, available_mb }.into())
    }

    /// Gives each device at least one layer, and each further layer to the one with the most free memory. Returns
    /// `None`, and assigns nothing, if the result does not fit.
    fn try_place_model(
        &mut self,
        model: &ModelFile,
        devices: &[Device],
    ) -> Result<Option<Vec<Placement>>, Error> {
        Error::ensure(self.add_device(devices[0])?, || {
            format!("{} is not available; change `device`", devices[0])
        })?;
        let layer_count = model.config.layers.len();
        let mut layer_counts = if devices.len() == 1 { vec![layer_count] } else { vec![1; devices.len()] };
        loop {
            let mut layers = 0..0;
            let placements = Vec::from_iter(devices.iter().zip(&layer_counts).map(|(&device, count)| {
                layers = layers.end..layers.end + count;
                Placement { device, layers: layers.clone() }
            }));
            // Unassigned layers are skipped before the last range, so that its estimate includes the head.
            let missing_count = layer_count - layers.end;
            let mut estimated = placements.clone();
            estimated[devices.len() - 1].layers = layers.start + missing_count..layer_count;
            let usages = estimated
                .iter()
                .map(|placement| self.compute_usage(model, placement))
                .collect::<Result<Vec<_>, _>>()?;
            if missing_count == 0 {
                if !usages.iter().all(|usage| usage.can_fit(self.min_capacity)) {
                    return Ok(None);
                }
                for (device, usage) in devices.iter().zip(usages) {
                    self.devices.entry(*device).and_modify(|entry| entry.1 = usage);
                }
                return Ok(Some(placements));
            }
            let max_free_index = (0..devices.len()).max_by_key(|&index| usages[index].count_free_bytes());
            layer_counts[max_free_index.expect("there is a device")] += 1;
        }
    }

    /// Returns whether the device exists.
    fn add_device(&mut self, device: Device) -> Result<bool, Error> {
        if !self.devices.contains_key(&device)
            && let Some(memory) = (self.open_device)(device)?
        {
            let usage = DeviceUsage {
                info: memory.get_memory_info()?,
                estimate: MemoryEstimate::default(),
                footprint: CacheFootprint::default(),
            };
            self.devices.insert(device, (memory, usage));
        }
        Ok(self.devices.contains_key(&device))
    }

    /// The usage of the placement's device if the placement were added.
    fn compute_usage(
        &self,
        model: &ModelFile,
        Placement { device, layers }: &Placement,
    ) -> Result<DeviceUsage, Error> {
        let &(ref memory, mut usage) = &self.devices[device];
        let estimate = model.estimate_memory(&**memory, layers.clone())?;
        usage.estimate.weight_bytes += estimate.weight_bytes;
        usage.estimate.workspace_bytes += estimate.workspace_bytes;
        usage.estimate.expanded_weight_bytes += estimate.expanded_weight_bytes;
        usage.footprint = usage.footprint + CacheFootprint::from_layers(&model.config, layers);
        Ok(usage)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::{BatchLimits, LinearSpec};
    use crate::gguf::test_support::get_fixture_directory;
    use crate::util::ErrorKind;

    /// 1,500 tokens and one extra page.
    const MIN_PAGE_COUNT: usize = 95;
    const GPU: Device = Device::Cuda(0);

    /// Each linear layer takes 10 MB, and 30 MB more when expanded. The cache gets half of the free memory by default.
    struct MockDevice {
        available_mb: usize,
        is_gpu: bool,
    }

    impl DeviceMemory for MockDevice {
        fn get_limits(&self) -> BatchLimits {
            BatchLimits { target_rows: 1, max_rows: 1, max_logits: 1, max_draft_step_rows: 0 }
        }

        fn get_memory_info(&self) -> Result<MemoryInfo, DeviceError> {
            Ok(MemoryInfo {
                available_bytes: self.available_mb * MEGABYTE,
                reserved_bytes: 0,
                default_cache_share: 0.5,
                max_cache_share: 1.0,
            })
        }

        fn estimate_memory(&self, linears: &[LinearSpec]) -> MemoryEstimate {
            let weight_bytes = linears.len() * 10 * MEGABYTE;
            MemoryEstimate {
                weight_bytes,
                workspace_bytes: 0,
                expanded_weight_bytes: usize::from(self.is_gpu) * 3 * weight_bytes,
            }
        }
    }

    /// Seven layers and a tied head: 290 MB on a [`MockDevice`], plus a few kilobytes of norms.
    fn open_model() -> ModelFile {
        let model = open_fixture("gemma3");
        assert_eq!(model.config.layers.len(), 7);
        model
    }

    fn open_fixture(name: &str) -> ModelFile {
        ModelFile::open(&get_fixture_directory(name).join("model.gguf")).unwrap()
    }

    fn plan_models(
        devices: &[Device],
        available_mb: &[usize],
        cache_mb: Option<usize>,
    ) -> Result<MemoryPlan, Error> {
        plan_files(&Vec::from_iter(devices.iter().map(|_| open_model())), devices, available_mb, cache_mb)
    }

    /// The CPU has as much memory as the first GPU.
    fn plan_files(
        files: &[ModelFile],
        devices: &[Device],
        available_mb: &[usize],
        cache_mb: Option<usize>,
    ) -> Result<MemoryPlan, Error> {
        let open_device = |device| {
            let (index, is_gpu) =
                if let Device::Cuda(ordinal) = device { (ordinal, true) } else { (0, false) };
            Ok(available_mb
                .get(index)
                .map(|&available_mb| Box::new(MockDevice { available_mb, is_gpu }) as _))
        };
        plan_memory(files, devices, &[1500], cache_mb, &open_device)
    }

    fn get_cache_mb(plan: Result<MemoryPlan, Error>) -> usize {
        plan.unwrap().cache_bytes.div_ceil(MEGABYTE)
    }

    #[test]
    fn default_cache_is_a_share_of_free_memory() {
        assert_eq!(get_cache_mb(plan_models(&[Device::Cpu], &[354], None)), 32);
    }

    #[test]
    fn cache_limit_is_lowered_to_free_memory() {
        assert_eq!(
            [10, 9999].map(|cache_mb| get_cache_mb(plan_models(&[Device::Cpu], &[354], Some(cache_mb)))),
            [10, 64]
        );
    }

    #[test]
    fn default_cache_is_raised_to_fit_the_largest_request() {
        let plan = plan_models(&[Device::Cpu], &[291], None).unwrap();
        assert_eq!(plan.cache_bytes, MIN_PAGE_COUNT * open_model().config.count_page_bytes(&(0..7)));
    }

    #[test]
    fn device_with_fewest_pages_sizes_every_cache() {
        assert_eq!(get_cache_mb(plan_models(&[GPU, Device::Cuda(1)], &[310, 900], None)), 2 * 10);
    }

    #[test]
    fn oversized_team_is_rejected_with_its_requirements() {
        let error = plan_models(&[Device::Cpu; 2], &[400, 400], None).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InsufficientMemory);
        assert!(
            matches!(
                error,
                Error::Device(DeviceError::InsufficientMemory { weight_mb: 581, available_mb: 400, .. })
            ),
            "{error}"
        );
    }

    #[test]
    fn weights_are_expanded_only_if_half_of_the_cache_remains() {
        let is_expanded = |available_mb, cache_mb| {
            plan_models(&[GPU], &[available_mb], cache_mb).unwrap().expanded_devices == [GPU]
        };
        assert_eq!(
            [is_expanded(2020, None), is_expanded(2040, None), is_expanded(1180, Some(10))],
            [false, true, true]
        );
    }

    #[test]
    fn model_is_split_over_the_fewest_gpus_by_their_memory() {
        let placements = plan_models(&[GPU], &[200, 140, 900], None).unwrap().placements;
        assert_eq!(
            placements,
            [[Placement { device: GPU, layers: 0..4 }, Placement { device: Device::Cuda(1), layers: 4..7 }]]
        );
    }

    #[test]
    fn split_model_does_not_displace_another() {
        let placements = plan_models(&[GPU, Device::Cuda(1)], &[200, 340, 200], None).unwrap().placements;
        assert_eq!(Vec::from_iter(placements.iter().map(Vec::len)), [3, 1]);
    }

    #[test]
    fn cache_limit_covers_the_states_and_pages_of_a_mixed_team() {
        let files = ["qwen35", "gemma4-e2b"].map(open_fixture);
        let plan = plan_files(&files, &[Device::Cpu; 2], &[9999], Some(20)).unwrap();
        let CacheCapacity { page_count, state_count } = plan.kv_cache.capacity;
        let kv_shapes =
            files.iter().flat_map(|file| file.config.list_kv_shapes(&file.config.get_all_layers()));
        let page_bytes: usize = kv_shapes.map(|shape| shape.page_bytes()).sum();
        // Three layers with six 16 × 16 matrices, and three positions of ten heads.
        let state_bytes = 3 * (6 * 16 * 16 + 3 * 10 * 16) * 4;
        assert_eq!(plan.cache_bytes, page_count * page_bytes + state_count * state_bytes);
        assert!(20 * MEGABYTE - plan.cache_bytes < page_bytes);
        assert!(page_count > MIN_PAGE_COUNT && state_count > 4, "{page_count} pages, {state_count} states");
    }

    #[test]
    fn split_hybrid_fits_on_a_gpu_with_only_recurrent_layers() {
        let plan = plan_files(&[open_fixture("qwen35")], &[GPU], &[110, 110], None).unwrap();
        assert_eq!(plan.placements[0][0].layers, 0..2);
        // That GPU has 20 MB left, of which the states of its two layers may take half.
        let state_bytes = plan.kv_cache.capacity.state_count * plan.kv_cache.footprint.state_bytes * 2 / 3;
        assert!((MEGABYTE..=10 * MEGABYTE).contains(&state_bytes), "{state_bytes}");
    }

    #[test]
    fn model_with_per_layer_inputs_is_not_split() {
        let files = [open_fixture("gemma4-e2b")];
        let weight_mb = plan_files(&files, &[Device::Cpu], &[9999], None).unwrap().weight_bytes / MEGABYTE;
        let error = plan_files(&files, &[GPU], &[weight_mb - 1; 2], None).unwrap_err();
        assert!(
            matches!(error, Error::Device(DeviceError::InsufficientMemory { device: GPU, .. })),
            "{error}"
        );
    }

    #[test]
    fn model_that_exceeds_all_gpus_is_rejected() {
        assert_eq!(plan_models(&[GPU], &[100, 100], None).unwrap_err().kind(), ErrorKind::InsufficientMemory);
    }
}
