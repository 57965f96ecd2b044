//! Line numbers for error messages.

/// Maps slices of a text to 1-based line numbers. Slices must be queried in ascending order of offset.
pub struct LineCounter<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl<'a> LineCounter<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    /// Returns the line on which `slice` starts. It must be a subslice of `self.text`.
    pub fn get_line_number(&mut self, slice: &str) -> usize {
        let offset = slice.as_ptr().addr() - self.text.as_ptr().addr();
        self.line += self.text[self.offset..offset].matches('\n').count();
        self.offset = offset;
        self.line
    }
}
