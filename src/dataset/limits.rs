//! Size limits of a dataset. They bound the memory that loading it can use.

pub const MAX_SOURCE_BYTES: u64 = 512 << 20;
pub const MAX_ROW_BYTES: usize = 16 << 20;
pub const MAX_ROWS: usize = 1_000_000;
pub const MAX_COLUMNS: usize = 4096;
/// Maximum nesting depth of arrays and objects in a cell. For JSON, serde_json enforces it.
pub const MAX_DEPTH: usize = 127;

pub fn check_source_size(byte_count: u64) -> Result<(), String> {
    check_limit(byte_count > MAX_SOURCE_BYTES, || {
        format!("the data exceeds the limit of {} MiB; split it into smaller files", MAX_SOURCE_BYTES >> 20)
    })
}

pub fn check_row_size(byte_count: usize) -> Result<(), String> {
    check_limit(byte_count > MAX_ROW_BYTES, || {
        format!("the row exceeds the limit of {} MiB; shorten or remove it", MAX_ROW_BYTES >> 20)
    })
}

pub fn check_row_count(row_count: usize) -> Result<(), String> {
    check_limit(row_count > MAX_ROWS, || {
        format!("the data exceeds the limit of {MAX_ROWS} rows; split it into smaller files")
    })
}

pub fn check_column_count(column_count: usize) -> Result<(), String> {
    check_limit(column_count > MAX_COLUMNS, || {
        format!("the data exceeds the limit of {MAX_COLUMNS} columns; use one row per question")
    })
}

pub fn format_depth_error() -> String {
    format!("a value exceeds the nesting limit of {MAX_DEPTH} levels; flatten or remove it")
}

fn check_limit(is_exceeded: bool, format_problem: impl FnOnce() -> String) -> Result<(), String> {
    if is_exceeded { Err(format_problem()) } else { Ok(()) }
}
