//! The layout of weights on a GPU, and the conversion of every stored type to it.
//!
//! A matrix is zero-padded to multiples of [`PADDING`] and stored as `[tile of 16 rows][chunk of 128 columns]`. A chunk
//! gives each of a warp's 32 lanes the 32 pairs of adjacent codes that form its tensor-core A fragments, and then the
//! scales. A code is split into a low and a high bit plane, so a weight keeps its stored width. K-quant sub-block scales
//! are multiplied out to f16, which costs up to 11% more memory for 4 bits and above, and 52% for Q2_K.

use std::io;
use std::ops::Range;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::modules::WARP_SIZE;
use crate::backend::LinearSource;
use crate::backend::quant_format::{DynQuantFormat, UnpackedBlock};
use crate::gguf::WeightType;

/// The columns of a chunk. Every matrix dimension and activation row is padded to a multiple of it.
pub const PADDING: usize = 128;
pub const TILE_ROWS: usize = 16;
/// The code pairs of one lane in one chunk.
const LANE_PAIRS: usize = TILE_ROWS * PADDING / 2 / WARP_SIZE;

pub fn pad_width(width: usize) -> usize {
    width.next_multiple_of(PADDING)
}

/// The parameters of linear.cu: `weight = scale × (code - zero_point) + min`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PackedFormat {
    /// 16 for plain f16 weights, which have no scales.
    low_bits: usize,
    high_bits: usize,
    /// The columns that share a scale.
    group_size: usize,
    /// `None` for a format that has mins instead.
    zero_point: Option<i32>,
    lookup_table: Option<[u8; 16]>,
}

impl PackedFormat {
    const F16: Self =
        Self { low_bits: 16, high_bits: 0, group_size: PADDING, zero_point: Some(0), lookup_table: None };

    pub fn from_weight_type(weight_type: WeightType) -> Self {
        DynQuantFormat::from_weight_type(weight_type).map_or(
            Self::F16,
            |DynQuantFormat { layout, .. }| Self {
                low_bits: layout.low_bits,
                high_bits: layout.high_bits,
                group_size: layout.sub_block_size,
                zero_point: layout.zero_point,
                lookup_table: layout.lookup_table,
            },
        )
    }

    pub fn build_definitions(self) -> String {
        let Self { low_bits, high_bits, group_size, .. } = self;
        let (has_min, zero_point) = (u8::from(self.zero_point.is_none()), self.zero_point.unwrap_or(0));
        let mut definitions = format!(
            "#define LOW_BITS {low_bits}\n#define HIGH_BITS {high_bits}\n#define GROUP_SIZE {group_size}\n\
             #define HAS_MIN {has_min}\n#define ZERO_POINT {zero_point}\n"
        );
        if let Some(table) = self.lookup_table {
            let words = table.as_chunks().0.iter().map(|&bytes| format!("{}u", u32::from_le_bytes(bytes)));
            definitions += &format!("#define CODE_TABLE {}\n", Vec::from_iter(words).join(", "));
        }
        definitions
    }

    /// The packed size of `row_count` rows, a multiple of [`TILE_ROWS`].
    pub fn count_bytes(self, row_count: usize, column_count: usize) -> usize {
        row_count / TILE_ROWS * column_count.div_ceil(PADDING) * 4 * self.count_chunk_words()
    }

    fn count_code_words(self) -> usize {
        2 * (self.low_bits + self.high_bits) * WARP_SIZE
    }

    /// 0 without scales, 1 for scales, 2 for scales and mins.
    fn count_scale_planes(self) -> usize {
        if self == Self::F16 { 0 } else { 1 + usize::from(self.zero_point.is_none()) }
    }

    fn count_chunk_words(self) -> usize {
        self.count_code_words() + TILE_ROWS / 2 * self.count_scale_planes() * (PADDING / self.group_size)
    }
}

/// One tile's weights in row-major order, with the padding at zero.
struct UnpackedTile {
    format: PackedFormat,
    column_count: usize,
    /// `[row][column / 2]`: two 16-bit codes each.
    code_pairs: Vec<u32>,
    /// `[row][column / group_size][scale, min]`.
    scales: Vec<[f16; 2]>,
}

/// Packs up to [`TILE_ROWS`] `rows` of `source` into one tile.
pub fn pack_tile(source: &dyn LinearSource, rows: Range<usize>, packed: &mut [u32]) -> io::Result<()> {
    let tile = UnpackedTile::from_source(source, rows)?;
    for (chunk, words) in packed.chunks_exact_mut(tile.format.count_chunk_words()).enumerate() {
        let (code_words, scale_words) = words.split_at_mut(tile.format.count_code_words());
        tile.pack_codes(chunk, code_words);
        tile.pack_scales(chunk, scale_words);
    }
    Ok(())
}

impl UnpackedTile {
    fn from_source(source: &dyn LinearSource, rows: Range<usize>) -> io::Result<Self> {
        let (weight_type, [_, input_size]) = (source.weight_type(), source.shape());
        let (format, column_count) = (PackedFormat::from_weight_type(weight_type), pad_width(input_size));
        let row_bytes = weight_type.compute_stored_bytes(input_size);
        let mut stored = vec![0; rows.len() * row_bytes];
        if !stored.is_empty() {
            source.read_at(rows.start * row_bytes, &mut stored)?;
        }

        let group_count = column_count / format.group_size;
        let mut code_pairs = vec![0; TILE_ROWS * column_count / 2];
        let mut scales = vec![[f16::ZERO; 2]; TILE_ROWS * group_count];
        let rows = bytemuck::cast_slice_mut(&mut code_pairs)
            .chunks_exact_mut(column_count)
            .zip(scales.chunks_exact_mut(group_count));
        for (stored, (codes, scales)) in stored.chunks_exact(row_bytes).zip(rows) {
            let is_finite = match DynQuantFormat::from_weight_type(weight_type) {
                Some(quant_format) => unpack_quantized_row(weight_type, quant_format, stored, codes, scales),
                None => {
                    convert_float_row(weight_type, stored, bytemuck::cast_slice_mut(&mut codes[..input_size]))
                }
            };
            if !is_finite {
                return Err(io::Error::new(
                    io::ErrorKind::InvalidData,
                    "a weight or its scale is NaN or beyond the f16 range of ±65504",
                ));
            }
        }
        Ok(Self { format, column_count, code_pairs, scales })
    }

    /// `words` is `[word / 2][lane][word % 2]`, so that a warp reads it in 8-byte accesses without bank conflicts.
    fn pack_codes(&self, chunk: usize, words: &mut [u32]) {
        let PackedFormat { low_bits, high_bits, .. } = self.format;
        let mut lane_words = [[0_u32; WARP_SIZE]; LANE_PAIRS];
        for pair in 0..LANE_PAIRS {
            // Lane l holds row l / 4 (+ 8 for odd pairs), and the (l % 4)-th two of eight consecutive columns.
            let mut lanes = [0_u32; WARP_SIZE];
            for (row, quad) in (8 * (pair % 2)..).zip(lanes.as_chunks_mut::<4>().0) {
                quad.copy_from_slice(
                    &self.code_pairs[(row * self.column_count + chunk * PADDING) / 2 + pair / 2 * 4..][..4],
                );
            }
            for (bits, first_bit, first_word) in [(low_bits, 0, 0), (high_bits, low_bits, 2 * low_bits)] {
                if bits > 0 {
                    let (mask, shift) = (((1 << bits) - 1) * 0x1_0001, pair * bits % 16);
                    for (word, codes) in lane_words[first_word + pair * bits / 16].iter_mut().zip(lanes) {
                        *word |= (codes >> first_bit & mask) << shift;
                    }
                }
            }
        }
        for (words, [even, odd]) in words.chunks_exact_mut(2 * WARP_SIZE).zip(lane_words.as_chunks().0) {
            for (lane, words) in words.as_chunks_mut().0.iter_mut().enumerate() {
                *words = [even[lane], odd[lane]];
            }
        }
    }

    /// `words` is `[row % 8][scale, min][group]`, each with the values of that row and of the row 8 below.
    fn pack_scales(&self, chunk: usize, words: &mut [u32]) {
        let (chunk_groups, row_groups) =
            (PADDING / self.format.group_size, self.column_count / self.format.group_size);
        let mut words = words.iter_mut();
        for row in 0..TILE_ROWS / 2 {
            for plane in 0..self.format.count_scale_planes() {
                for (group, word) in (chunk * chunk_groups..(chunk + 1) * chunk_groups).zip(&mut words) {
                    let [low, high] =
                        [row, row + 8].map(|row| self.scales[row * row_groups + group][plane].to_bits());
                    *word = u32::from(low) | u32::from(high) << 16;
                }
            }
        }
    }
}

/// Returns whether every scale is finite.
fn unpack_quantized_row(
    weight_type: WeightType,
    DynQuantFormat { layout, unpack }: DynQuantFormat,
    stored: &[u8],
    codes: &mut [u16],
    scales: &mut [[f16; 2]],
) -> bool {
    let (block_size, block_bytes) = weight_type.block_layout();
    let (mut block, mut wide_scales) = (UnpackedBlock::default(), Vec::with_capacity(2 * scales.len()));
    for (stored, codes) in stored.chunks_exact(block_bytes).zip(codes.chunks_exact_mut(block_size)) {
        unpack(stored, &mut block);
        codes.iter_mut().zip(block.quants.as_flattened()).for_each(|(code, &quant)| *code = quant.into());
        wide_scales.extend(
            (0..block_size / layout.sub_block_size)
                .flat_map(|index| block.compute_scale_and_min(layout, index)),
        );
    }
    convert_to_finite_f16(&wide_scales, &mut scales.as_flattened_mut()[..wide_scales.len()])
}

/// Returns whether every weight is finite as an f16.
fn convert_float_row(weight_type: WeightType, stored: &[u8], weights: &mut [f16]) -> bool {
    let values: Vec<f32> = match weight_type {
        WeightType::F16 => {
            stored.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect()
        }
        WeightType::Bf16 => {
            stored.as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect()
        }
        _ => stored.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
    };
    convert_to_finite_f16(&values, weights)
}

fn convert_to_finite_f16(values: &[f32], halves: &mut [f16]) -> bool {
    halves.convert_from_f32_slice(values);
    halves.iter().fold(true, |is_finite, half| is_finite & half.is_finite())
}
