//! The colors that the SVG figures and the HTML pages share.

use plotters::style::RGBColor;

/// A color as `0xRRGGBB` in each theme. Figures are rendered with `light`; in dark mode, the page's CSS
/// replaces it with `dark`.
#[derive(Clone, Copy)]
pub struct ThemeColor {
    pub light: u32,
    pub dark: u32,
}

pub const BACKGROUND_COLOR: ThemeColor = ThemeColor { light: 0xFFFFFF, dark: 0x1B1F26 };
pub const GRID_COLOR: ThemeColor = ThemeColor { light: 0xE3E6EA, dark: 0x333A45 };
pub const TEXT_COLOR: ThemeColor = ThemeColor { light: 0x22262C, dark: 0xE4E7EC };
/// A color-blind-safe palette: six colors from Okabe and Ito, and "wine" from Paul Tol.
pub const SERIES_COLORS: [ThemeColor; 7] = [
    ThemeColor { light: 0x0072B2, dark: 0x3D9BDC },
    ThemeColor { light: 0xE69F00, dark: 0xF0B429 },
    ThemeColor { light: 0x009E73, dark: 0x2FC79B },
    ThemeColor { light: 0xCC79A7, dark: 0xE8A9CC },
    ThemeColor { light: 0x56B4E9, dark: 0xA6DBF8 },
    ThemeColor { light: 0x882255, dark: 0xC4538B },
    ThemeColor { light: 0xD55E00, dark: 0xF07F2E },
];

impl ThemeColor {
    /// The light-theme color.
    pub fn to_rgb(self) -> RGBColor {
        let [_, red, green, blue] = self.light.to_be_bytes();
        RGBColor(red, green, blue)
    }
}
