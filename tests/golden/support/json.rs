//! Line-oriented views of JSON values.

use std::collections::BTreeSet;

use serde_json::Value;

pub fn as_array(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("expected an array, got {value}"))
}

/// Formats `value` compactly with sorted keys and without null members. Floats are rounded to 6 decimals,
/// because statistics may differ in their last bits between platforms.
pub fn format_value(value: &Value) -> String {
    match value {
        Value::Number(number) if number.is_f64() => {
            ((number.as_f64().unwrap() * 1e6).round() / 1e6 + 0.0).to_string()
        }
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(format_value)).join(",")),
        Value::Object(_) => format!("{{{}}}", format_members(value, &[]).join(" ")),
        _ => value.to_string(),
    }
}

/// Returns `key=value` for each non-null member of `object` that is not in `excluded_keys`, sorted by key.
pub fn format_members(object: &Value, excluded_keys: &[&str]) -> Vec<String> {
    let members = object.as_object().unwrap_or_else(|| panic!("expected an object, got {object}"));
    let mut lines: Vec<String> = members
        .iter()
        .filter(|(key, value)| !value.is_null() && !excluded_keys.contains(&key.as_str()))
        .map(|(key, value)| format!("{key}={}", format_value(value)))
        .collect();
    lines.sort();
    lines
}

/// Inserts the path of every object key under `value` into `paths`, as in `.cells[].accuracy`.
pub fn collect_key_paths(value: &Value, prefix: &str, paths: &mut BTreeSet<String>) {
    match value {
        Value::Array(items) => {
            for item in items {
                collect_key_paths(item, &format!("{prefix}[]"), paths);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                let path = format!("{prefix}.{key}");
                collect_key_paths(member, &path, paths);
                paths.insert(path);
            }
        }
        _ => (),
    }
}
