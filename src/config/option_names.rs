//! `FromStr` for the option types without parameters. The names are the values of their flags.

use std::str::FromStr;

use crate::dataset::{DecimalMark, Reading};
use crate::protocol::Order;
use crate::scoring::Kind;

macro_rules! implement_from_str {
    ($type:ident { $($name:literal => $variant:ident),+ }) => {
        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                match text {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(format!("expected one of {}", [$($name),+].join(", "))),
                }
            }
        }
    };
}

implement_from_str!(Kind { "number" => Number, "choice" => Choice, "math" => Math, "text" => Text });
implement_from_str!(Order { "shuffled" => Shuffled, "fixed" => Fixed });
implement_from_str!(DecimalMark { "point" => Point, "comma" => Comma });
implement_from_str!(Reading { "from-0" => FromZero, "from-1" => FromOne, "text" => Text });

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use clap::ValueEnum;

    use super::*;

    fn assert_flag_values_parse<T: ValueEnum + FromStr<Err = String> + PartialEq + Debug>() {
        for variant in T::value_variants() {
            assert_eq!(variant.to_possible_value().unwrap().get_name().parse().as_ref(), Ok(variant));
        }
    }

    #[test]
    fn every_flag_value_parses() {
        assert_flag_values_parse::<Kind>();
        assert_flag_values_parse::<Order>();
        assert_flag_values_parse::<DecimalMark>();
        assert_flag_values_parse::<Reading>();
    }
}
