//! Canonicalization tests on bare values.

use crate::scoring::answer::Answer;
use crate::scoring::question::Kind;

/// Each of `groups` lists equivalent values, starting with their canonical form.
fn assert_canonical_forms(kind: Kind, groups: &[&[&str]]) {
    let cases = groups.iter().flat_map(|group| group.iter().map(|value| (group[0], value)));
    let failures: Vec<_> = cases
        .map(|(canonical, value)| (value, canonical, Answer::parse(value, kind, &[])))
        .filter(|(_, canonical, answer)| answer.as_ref().map(Answer::as_str) != Some(canonical))
        .map(|failure| format!("{failure:?}"))
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn canonicalizes_numbers() {
    assert_canonical_forms(
        Kind::Number,
        &[
            &[
                "4",
                "+4",
                "04",
                "4.00",
                "four",
                "8/2",
                "４",
                "$4",
                "4 cm^2",
                "4 m²",
                "(4)",
                "4.",
                "2^2",
                "\\sqrt{16}",
            ],
            &["-4", "−4", "-$4", "$-4", "- 4", "negative four", "minus 4", "-£4"],
            &["4.2", "4.2%", "4.2\\%", "four point two", "4 1/5", "4\\frac15", "\\dfrac{21}{5}", "42e-1"],
            &["42", "42%", "forty-two", "Rs. 42", "42°", "42^{\\circ}", "**42**"],
            &[
                "1250000",
                "1,250,000",
                "12,50,000",
                "1 250 000",
                "1{,}250{,}000",
                "1.25 million",
                "1250k",
                "1.25 × 10⁶",
            ],
            &["2305", "two thousand three hundred and five", "2\\,305"],
            &["2.5", "2½", "two and a half", "2 and a half", "5/2"],
            &["-1/3", "-\\frac{1}{3}", "\\frac{-1}{3}", "-0.\\overline{3}", "-2/6"],
            &["0.75", ".75", "three quarters", "¾"],
            &["0", "-0", "0.0", "zero"],
            &["9007199254740993", "9,007,199,254,740,993"],
        ],
    );
}

#[test]
fn canonicalizes_choices() {
    assert_canonical_forms(
        Kind::Choice,
        &[&["D", "d", "(D)", "D)", "D.", "[D]", "Option D", "\\text{(D)}", "**D**", "D) 14"]],
    );
}

#[test]
fn canonicalizes_math_expressions() {
    assert_canonical_forms(
        Kind::Math,
        &[
            &[
                "0.5",
                "\\frac12",
                "\\tfrac 12",
                "1/2",
                "2^{-1}",
                "x = \\frac{2}{4}",
                "2x = 1",
                "\\frac{1}{2}\\text{ m}^2",
            ],
            &[
                "12500",
                "12,500",
                "12,\\!500",
                "\\$12{,}500",
                "1.25 \\times 10^4",
                "12500 \\mbox{ square feet}",
            ],
            &[
                "40",
                "40^\\circ",
                "40°",
                "\\angle A = 40^{\\circ}",
                "40\\%",
                "40 degrees",
                "f(3) = 5 \\cdot 8 = 40",
            ],
            &[
                "\\frac{\\sqrt{2}}{2}",
                "\\frac1{\\sqrt2}",
                "\\sqrt{1/2}",
                "√2/2",
                "2^{-1/2}",
                "sqrt(2)/2 \\approx 0.71",
            ],
            &["3\\sqrt{2}", "\\sqrt{18}", "\\sqrt3\\sqrt6", "3 \\sqrt 2 \\text{ cm}", "3*sqrt(2)"],
            &["-1 + \\sqrt{2}", "\\frac{1}{1+\\sqrt{2}}"],
            &["2\\sqrt[3]{2}", "\\sqrt[3]{16}"],
            &["2 - 3i", "-3i+2", "(3+2i)/i", "2-\\sqrt{-9}"],
            &["\\frac{3\\pi}{4}", "\\frac34\\pi", "3π/4", "0.75 pi"],
            &["x^{2} - 1", "(x-1)(x+1)", "-1 + x²", "f(x) = x**2 - 1", "y + 1 = x^2"],
            &["\\frac{1}{x + 1}", "\\frac{2}{2+2x}", "(x+1)^{-1}"],
            &["2ab", "2ba", "b \\cdot 2a"],
            &["2k"],
            &["20", "\\binom{6}{3}", "5!/6", "{40 \\over 2}", "20^o"],
            &["(-\\infty, \\infty)", "x \\in \\mathbb{R}"],
            &["\\sin(2x)", "\\sin 2x", "sin(2x)"],
            &["(3)^{5000}", "3^5000"],
            &["x + 2y - z + 3 = 0", "2x+4y-2z=-6"],
            &["-3, 1", "1,-3", "\\{1, -3\\}", "x = 1 \\text{ or } x = -3", "-1 \\pm 2", "1 and -3"],
            &[
                "(1, 200)",
                "\\left(1,200\\right)",
                "y = 200, x = 1",
                "(x,y)=(1,200)",
                "\\begin{bmatrix}1\\\\200\\end{bmatrix}",
            ],
            &["(200, 1)", "\\left(\\begin{array}{c}200\\\\1\\end{array}\\right)", "\\langle 200, 1 \\rangle"],
            &["(1, 200]", "x \\in (1,200]", "1 < x \\leq 200", "200 ≥ t > 1"],
            &["(-\\infty, 0) \\cup [2, \\infty)", "[2,+∞) ∪ (-∞,0)", "x < 0 \\text{ or } x \\ge 2"],
            &[
                "\\begin{pmatrix} 1 & 0.5 \\\\ 0 & 2 \\end{pmatrix}",
                "\\begin{bmatrix}1&1/2\\\\0&2\\\\\\end{bmatrix}",
            ],
            &["101_{2}", "101_2", "101₂"],
            &["\\emptyset", "\\varnothing", "\\{\\}"],
            &["west", "\\text{West}", "\\textbf{west}"],
            &["D", "\\text{(D)}"],
            &["2:3", "2 : 3"],
        ],
    );
}

#[test]
fn canonicalizes_text() {
    assert_canonical_forms(
        Kind::Text,
        &[
            &[
                "eiffel tower",
                "The Eiffel Tower.",
                "\"Eiffel  tower\"",
                "**Eiffel-Tower**",
                "Eiffel Tower (Paris)",
            ],
            &["sao paulo", "São Paulo"],
            &["usa", "the U.S.A."],
            &["vitamin a", "Vitamin A"],
            &["a", "A"],
            &["c++", "C++"],
            &["yes", "Yes.", "TRUE"],
            &["no", "False"],
            &["true grit", "True Grit"],
            &["7", "seven", "7.0"],
            &["-7", "−7"],
            &["4.2 km", "4.2 KM"],
            &["서울"],
            &["])", "] )"],
        ],
    );
}
