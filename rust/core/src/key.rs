//! Workload keys, and how far apart two of them are.

use std::sync::Arc;

use num_bigint::BigInt;
use num_traits::{FromPrimitive, ToPrimitive, Zero};

use crate::json::{self, Value};

/// A name and its arguments, flattened.
#[derive(Clone, Debug, PartialEq)]
pub struct Key {
    pub name: Value<'static>,
    /// `None` for a key that is not a JSON list with at least one item. The name is then its text.
    pub args: Option<Vec<Value<'static>>>,
}

impl Key {
    /// TVM's `decode_workload_key`.
    pub fn decode(text: &str) -> Self {
        let parsed = json::parse(text.as_bytes()).ok();
        let Some([name, nested @ ..]) = parsed.as_ref().and_then(json::as_list) else {
            return Self {
                name: Value::Str(text.to_owned().into()),
                args: None,
            };
        };
        let mut args = Vec::new();
        flatten(nested, &mut args);
        Self {
            name: name.to_static(),
            args: Some(args),
        }
    }

    pub fn args(&self) -> &[Value<'static>] {
        self.args.as_deref().unwrap_or_default()
    }

    /// A text that two keys share exactly when they are one key.
    pub fn identity(&self) -> String {
        let items = std::iter::once(&self.name).chain(self.args());
        json::dump(&Value::Array(Arc::new(items.map(plain).collect())))
    }

    /// TVM's `calc_workload_dis_factor`, but infinite where that raises or goes negative.
    pub fn factor(&self, tuned: &Key) -> f64 {
        if !equal(&self.name, &tuned.name) || self.args().len() != tuned.args().len() {
            return f64::INFINITY;
        }
        let ratios = self
            .args()
            .iter()
            .zip(tuned.args())
            .map(|(a, b)| ratio(a, b));
        let product = ratios.product::<Option<f64>>();
        product
            .filter(|&factor| factor > 0.0)
            .unwrap_or(f64::INFINITY)
    }
}

fn flatten(items: &[Value<'_>], out: &mut Vec<Value<'static>>) {
    for item in items {
        match item {
            Value::Array(inner) => flatten(inner, out),
            _ => out.push(item.to_static()),
        }
    }
}

/// Rewrites `true`, `1.0` and `1`, which Python holds equal, all as `1`.
pub(crate) fn plain<'s>(value: &Value<'s>) -> Value<'s> {
    match value {
        Value::Array(items) => Value::Array(Arc::new(items.iter().map(plain).collect())),
        Value::Object(fields) => {
            let mut fields: Vec<_> = fields.iter().map(|(k, v)| (k.clone(), plain(v))).collect();
            fields.sort_by(|a, b| a.0.cmp(&b.0));
            Value::Object(Arc::new(fields))
        }
        Value::Bool(flag) => Value::Int(i64::from(*flag)),
        Value::Float(number) if number.fract() == 0.0 => BigInt::from_f64(*number)
            .map_or(Value::Float(*number), |whole| plain(&Value::BigInt(whole))),
        Value::BigInt(number) => number.to_i64().map_or_else(|| value.clone(), Value::Int),
        _ => value.clone(),
    }
}

fn equal(a: &Value<'static>, b: &Value<'static>) -> bool {
    a == b || plain(a) == plain(b)
}

fn integer(value: &Value<'_>) -> Option<BigInt> {
    match value {
        Value::Bool(flag) => Some(u8::from(*flag).into()),
        Value::Int(number) => Some((*number).into()),
        Value::BigInt(number) => Some(number.clone()),
        _ => None,
    }
}

/// One argument's share of the factor, or `None` if it rules the pair out.
pub(crate) fn ratio(wanted: &Value<'static>, tuned: &Value<'static>) -> Option<f64> {
    if let (&Value::Int(wanted @ 1..), &Value::Int(tuned @ 1..)) = (wanted, tuned) {
        return (wanted % tuned == 0).then_some((wanted / tuned) as f64);
    }
    let Some(size) = integer(wanted).filter(|size| !size.is_zero()) else {
        return equal(wanted, tuned).then_some(1.0);
    };
    if let Value::Float(part) = tuned {
        let size = size.to_f64()?;
        return (size % part == 0.0).then(|| size / part);
    }
    let part = integer(tuned).filter(|part| !part.is_zero())?;
    (&size % &part).is_zero().then(|| (size / part).to_f64())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn factors_are_tvms_or_infinite() {
        let (none, huge) = (f64::INFINITY, format!("1{}", "0".repeat(400)));
        let cases = [
            ("8", "2", 4.0),
            ("2", "8", none),
            ("8", "2.0", 4.0),
            ("5", "2.5", 2.0),
            ("8.0", "2", none),
            ("8.0", "8", 1.0),
            ("4", "true", 4.0),
            ("true", "false", none),
            ("0", "false", 1.0),
            ("NaN", "NaN", none),
            ("8", "-2", none),
            ("-1, -1", "1, 1", 1.0),
            ("8", "null", none),
            ("[8, [6]], \"a\"", "4, 2, [], \"a\"", 6.0),
            (&huge, "1", none),
            (&huge, &huge, 1.0),
        ];
        for (wanted, tuned, factor) in cases {
            let key = |args| Key::decode(&format!("[\"f\", {args}]"));
            assert_eq!(
                key(wanted).factor(&key(tuned)),
                factor,
                "{wanted} against {tuned}"
            );
        }
    }

    #[test]
    fn what_is_not_a_list_is_a_name() {
        for text in ["", "[]", "5", "{}", "[1"] {
            assert_eq!(
                Key::decode(text),
                Key {
                    name: Value::Str(text.into()),
                    args: None
                }
            );
        }
    }
}
