//! Metadata values, stored about as compactly as in the file.

/// A numeric or boolean metadata type. The discriminant is its type id in a GGUF header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScalarType {
    U8 = 0,
    I8 = 1,
    U16 = 2,
    I16 = 3,
    U32 = 4,
    I32 = 5,
    F32 = 6,
    Bool = 7,
    U64 = 10,
    I64 = 11,
    F64 = 12,
}

pub const STRING_TYPE_ID: u32 = 8;
pub const ARRAY_TYPE_ID: u32 = 9;

impl ScalarType {
    pub fn from_id(id: u32) -> Option<Self> {
        use ScalarType::*;
        [U8, I8, U16, I16, U32, I32, F32, Bool, U64, I64, F64]
            .into_iter()
            .find(|&scalar_type| scalar_type as u32 == id)
    }

    pub fn byte_size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::U16 | Self::I16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    fn decode_integer(self, bytes: &[u8]) -> Option<i64> {
        let bits = decode_little_endian(bytes);
        let padding_bits = 64 - 8 * bytes.len();
        match self {
            Self::U8 | Self::U16 | Self::U32 | Self::U64 | Self::Bool => bits.try_into().ok(),
            Self::I8 | Self::I16 | Self::I32 | Self::I64 => {
                Some((bits << padding_bits) as i64 >> padding_bits)
            }
            Self::F32 | Self::F64 => None,
        }
    }

    fn decode_float(self, bytes: &[u8]) -> Option<f64> {
        match self {
            Self::F32 => Some(f32::from_bits(decode_little_endian(bytes) as u32).into()),
            Self::F64 => Some(f64::from_bits(decode_little_endian(bytes))),
            _ => self.decode_integer(bytes).map(|integer| integer as f64),
        }
    }
}

fn decode_little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// A list of values of one type. A scalar is a one-element list.
#[derive(Debug)]
pub enum MetadataValues {
    Scalars {
        scalar_type: ScalarType,
        bytes: Vec<u8>,
    },
    /// The concatenated strings and each one's end offset, so that a vocabulary needs only two allocations.
    Strings {
        text: String,
        end_offsets: Vec<usize>,
    },
}

impl From<&str> for MetadataValues {
    fn from(text: &str) -> Self {
        Self::Strings { text: text.into(), end_offsets: vec![text.len()] }
    }
}

impl From<i64> for MetadataValues {
    fn from(integer: i64) -> Self {
        Self::Scalars { scalar_type: ScalarType::I64, bytes: integer.to_le_bytes().into() }
    }
}

impl From<f64> for MetadataValues {
    fn from(number: f64) -> Self {
        Self::Scalars { scalar_type: ScalarType::F64, bytes: number.to_le_bytes().into() }
    }
}

/// Each conversion returns `None` for values of another type. An empty list converts to every type.
impl MetadataValues {
    pub fn to_strings(&self) -> Option<Vec<&str>> {
        match self {
            Self::Strings { text, end_offsets } => {
                let mut start = 0;
                Some(end_offsets.iter().map(|&end| &text[std::mem::replace(&mut start, end)..end]).collect())
            }
            Self::Scalars { bytes, .. } => bytes.is_empty().then(Vec::new),
        }
    }

    pub fn to_integers(&self) -> Option<Vec<i64>> {
        self.decode_scalars(ScalarType::decode_integer)
    }

    pub fn to_floats(&self) -> Option<Vec<f64>> {
        self.decode_scalars(ScalarType::decode_float)
    }

    fn decode_scalars<T>(&self, decode: impl Fn(ScalarType, &[u8]) -> Option<T>) -> Option<Vec<T>> {
        match self {
            Self::Scalars { scalar_type, bytes } => bytes
                .chunks(scalar_type.byte_size())
                .map(|value_bytes| decode(*scalar_type, value_bytes))
                .collect(),
            Self::Strings { end_offsets, .. } => end_offsets.is_empty().then(Vec::new),
        }
    }
}
