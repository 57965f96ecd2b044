//! Adapts the library's messages to an interface's own parameter syntax.

use super::find_parameters;

/// Replaces each parameter that an error or warning names, including its backticks, with `format_parameter(name)`.
/// External text in `message`, such as a dataset value, is never replaced.
pub fn replace_parameters(message: &str, format_parameter: impl Fn(&str) -> String) -> String {
    let (mut output, mut copied_end) = (String::new(), 0);
    for (range, parameter) in find_parameters(message) {
        output.extend([&message[copied_end..range.start], &format_parameter(parameter)]);
        copied_end = range.end;
    }
    output + &message[copied_end..]
}
