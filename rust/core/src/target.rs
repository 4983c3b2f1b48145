//! Targets in every spelling TVM has used, reduced to one.

use std::collections::BTreeMap;

use crate::json::{self, Value};

type Options = BTreeMap<String, String>;

/// Options that say which device is meant. Leaving one out means another device.
const DEVICE_OPTIONS: [&str; 5] = ["arch", "device", "mattr", "mcpu", "model"];
/// Options that never tell two devices apart.
const INCIDENTAL_OPTIONS: [&str; 6] = ["host", "keys", "libs", "mtriple", "num-cores", "tag"];

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// Empty for a record that states no target.
    pub kind: String,
    /// The keys that TVM 0.19 dispatches on.
    pub keys: Vec<String>,
    /// Without those that only restate a default.
    options: Options,
}

impl Target {
    /// Reads an option string or the text of a JSON object.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim_start().starts_with('{') {
            return Self::from_json(&json::parse(text.as_bytes())?);
        }
        let words = shlex::split(text).ok_or("a quote in the target is not closed")?;
        let mut words = words.into_iter().peekable();
        let kind = words.next().unwrap_or_default();
        let mut options = Options::new();
        while let Some(word) = words.next() {
            let option = word.trim_start_matches('-');
            let (name, value) = match option.split_once('=') {
                Some((name, value)) => (name, value.to_owned()),
                None => (
                    option,
                    words
                        .next_if(|next| !next.starts_with('-'))
                        .unwrap_or("1".into()),
                ),
            };
            options.insert(name.to_owned(), value);
        }
        Self::new(kind, options)
    }

    pub fn from_json(value: &Value<'_>) -> Result<Self, String> {
        let fields = match value {
            Value::Null => return Self::parse(""),
            Value::Str(text) => return Self::parse(text),
            Value::Object(fields) => fields,
            _ => return Err("a target must be a string or an object".into()),
        };
        let given = fields.iter().filter(|(_, value)| *value != Value::Null);
        let mut options: Options = given
            .map(|(k, v)| (k.to_string(), option_text(v)))
            .collect();
        Self::new(
            options.remove("kind").ok_or("the target has no \"kind\"")?,
            options,
        )
    }

    fn new(kind: String, mut options: Options) -> Result<Self, String> {
        if kind.starts_with(['-', '[']) {
            return Err(format!("a target starts with its kind, not with `{kind}`"));
        }
        if let Some(triple) = options.remove("target") {
            options.insert("mtriple".into(), triple);
        }
        for (name, value) in &mut options {
            match (name.as_str(), value.as_str()) {
                ("host", _) if value.matches("host").count() < 4 => {
                    *value = Self::parse(value)?.text()
                }
                (_, "true" | "True") => *value = "1".into(),
                (_, "false" | "False") => *value = "0".into(),
                // Order matters only where a later entry takes a feature away.
                ("mattr", _) if !value.starts_with('-') && !value.contains(",-") => {
                    let mut features: Vec<_> = value.split(',').collect();
                    features.sort_unstable();
                    *value = features.join(",");
                }
                _ => {}
            }
        }
        options.retain(|name, value| !is_default(&kind, name, value));
        let keys = dispatch_keys(
            &kind,
            &options,
            options.get("keys").map_or("", String::as_str),
        );
        options.remove("keys");
        if keys != dispatch_keys(&kind, &options, "") {
            options.insert("keys".into(), keys.join(","));
        }
        Ok(Self {
            kind,
            keys,
            options,
        })
    }

    /// The one spelling that all spellings of this target share. It parses back to this target.
    pub fn text(&self) -> String {
        let mut text = quoted(&self.kind);
        for (name, value) in &self.options {
            text += &format!(" -{}={}", quoted(name), quoted(value));
        }
        text
    }

    pub fn model(&self) -> &str {
        self.option("model").unwrap_or("unknown")
    }

    fn option(&self, name: &str) -> Option<&str> {
        let value = self.options.get(name)?;
        Some(match (name, value.as_str()) {
            ("mcpu", "core-avx2") => "haswell",
            ("mcpu", "core-avx-i") => "ivybridge",
            ("mcpu", "corei7-avx") => "sandybridge",
            ("mcpu", "corei7") => "nehalem",
            ("mcpu", "skx") => "skylake-avx512",
            _ => value,
        })
    }

    /// The processor family, where the target gives it away.
    fn architecture(&self) -> Option<&str> {
        let (name, is_triple) = match self.option("mtriple") {
            Some(triple) => (triple.split('-').next()?, true),
            None => (self.option("mcpu").filter(|_| is_cpu(&self.kind))?, false),
        };
        let families: [(&str, &[&str]); 4] = [
            ("aarch64", &["aarch64", "arm64", "apple-", "neoverse"]),
            ("arm", &["arm", "thumb", "cortex-m"]),
            ("riscv64", &["generic-rv64"]),
            (
                "x86_64",
                &[
                    "amd64",
                    "x86-64",
                    "znver",
                    "skylake",
                    "haswell",
                    "broadwell",
                    "sapphire",
                ],
            ),
        ];
        let family = families
            .iter()
            .find(|(_, starts)| starts.iter().any(|s| name.starts_with(s)));
        let is_intel = ["lake", "bridge", "rapids"]
            .iter()
            .any(|part| name.contains(part));
        family
            .map(|f| f.0)
            .or(is_intel.then_some("x86_64"))
            .or(is_triple.then_some(name))
    }

    fn shares_architecture(&self, other: &Self) -> bool {
        let is_arm = |target: &Self| target.keys.iter().any(|key| key == "arm_cpu");
        match (self.architecture(), other.architecture()) {
            (Some(ours), Some(theirs)) => ours == theirs,
            (Some("x86_64"), None) => !is_arm(other),
            (None, Some("x86_64")) => !is_arm(self),
            _ => true,
        }
    }

    pub fn is_same_device(&self, other: &Self) -> bool {
        let agrees = |name: &String| {
            INCIDENTAL_OPTIONS.contains(&name.as_str())
                || other
                    .option(name)
                    .is_none_or(|theirs| Some(theirs) == self.option(name))
        };
        self.kind == other.kind
            && self.shares_architecture(other)
            && DEVICE_OPTIONS
                .iter()
                .all(|name| self.option(name) == other.option(name))
            && self.options.keys().all(agrees)
    }

    /// For a query: 0 for the wanted device, 1 for another of its kind, 2 for another kind.
    pub fn distance(&self, wanted: &Self) -> u8 {
        if self.kind != wanted.kind && !self.kind.is_empty() {
            return 2;
        }
        u8::from(!self.is_same_device(wanted))
    }

    /// For compiling: as [`Self::distance`], but `None` for another kind or architecture.
    pub fn rank(&self, wanted: &Self) -> Option<u8> {
        Some(self.distance(wanted)).filter(|&rank| rank < 2 && self.shares_architecture(wanted))
    }
}

fn quoted(word: &str) -> String {
    if word.contains(|c: char| c.is_whitespace() || "'\"\\#".contains(c)) {
        format!("'{}'", word.replace('\'', "'\\''"))
    } else {
        word.to_owned()
    }
}

fn option_text(value: &Value<'_>) -> String {
    match value {
        Value::Str(text) => text.to_string(),
        Value::Array(items) => items.iter().map(option_text).collect::<Vec<_>>().join(","),
        _ => json::dump(value),
    }
}

fn is_cpu(kind: &str) -> bool {
    matches!(kind, "llvm" | "c")
}

/// Whether an option is one that some releases print and others leave out.
fn is_default(kind: &str, name: &str, value: &str) -> bool {
    name.starts_with("feature.")
        || matches!(
            (kind, name, value),
            (_, _, "")
                | (_, "model", "unknown")
                | (_, "link-params", "0")
                | ("cuda" | "nvptx", "max_num_threads", "1024")
                | ("cuda" | "nvptx", "thread_warp_size", "32")
                | (
                    "opencl" | "metal" | "vulkan" | "rocm" | "webgpu",
                    "max_num_threads",
                    "256"
                )
                | ("opencl" | "metal" | "rocm", "max_threads_per_block", "256")
                | ("opencl" | "vulkan", "thread_warp_size", "1")
                | ("opencl", "max_function_args", "128")
                | (
                    "opencl",
                    "max_shared_memory_per_block" | "texture_spatial_limit",
                    "16384"
                )
                | ("metal", "max_function_args", "31")
                | ("metal", "max_shared_memory_per_block", "32768")
                | ("metal", "thread_warp_size", "16")
                | ("rocm", "max_shared_memory_per_block", "65536")
                | ("rocm", "thread_warp_size", "64")
        )
}

fn dispatch_keys(kind: &str, options: &Options, given: &str) -> Vec<String> {
    let option = |name| options.get(name).map_or("", String::as_str);
    let mut keys: Vec<&str> = given.split(',').filter(|key| !key.is_empty()).collect();
    let is_arm = ["arm", "aarch64"]
        .iter()
        .any(|start| option("mtriple").starts_with(start))
        || option("mcpu").starts_with("cortex-m");
    if is_cpu(kind) && is_arm {
        keys.extend(["arm_cpu", "cpu"]);
    }
    let defaults: &[&str] = match kind {
        _ if !keys.is_empty() => &[],
        "llvm" | "c" | "stackvm" => &["cpu"],
        "cuda" | "nvptx" => &["cuda", "gpu"],
        "rocm" | "opencl" | "metal" | "vulkan" | "webgpu" => &[kind, "gpu"],
        "hexagon" => &["hexagon", "cpu"],
        "sdaccel" => &["sdaccel", "hls"],
        "aocl" | "aocl_sw_emu" => &["aocl", "hls"],
        _ => &[],
    };
    keys.push(option("device"));
    keys.extend(defaults);
    let mut seen = foldhash::HashSet::default();
    keys.into_iter()
        .filter(|key| !key.is_empty() && seen.insert(*key))
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(text: &str) -> Target {
        Target::parse(text).unwrap()
    }

    #[test]
    fn spellings_of_one_target_are_one_target() {
        let spellings = [
            ("llvm", "llvm -keys=cpu -link-params=0 "),
            (
                "llvm --mcpu skylake",
                r#"{"kind": "llvm", "mcpu": "skylake", "tag": ""}"#,
            ),
            (
                "cuda -model=unknown",
                "cuda -keys=cuda,gpu -max_num_threads=1024",
            ),
            (
                "llvm -target=armv7a-linux",
                "llvm -keys=arm_cpu,cpu -mtriple=armv7a-linux",
            ),
            (
                "metal -host='llvm -mcpu=x'",
                r#"{"kind":"metal","host":{"kind":"llvm","mcpu":"x"}}"#,
            ),
        ];
        for (a, b) in spellings {
            assert_eq!(target(a), target(b));
            assert_eq!(target(&target(b).text()), target(a));
        }
    }

    #[test]
    fn keys_follow_tvm() {
        assert_eq!(
            target("opencl -device=mali").keys,
            ["mali", "opencl", "gpu"]
        );
        assert_eq!(target("ext_dev -device=vta -keys=cpu").keys, ["cpu", "vta"]);
    }

    #[test]
    fn rank_tells_devices_and_architectures_apart() {
        let rank = |text| target(text).rank(&target("llvm -mcpu=haswell -num-cores=2"));
        assert_eq!(
            rank("llvm -mcpu=core-avx2 -mtriple=x86_64-linux-gnu -num-cores=8"),
            Some(0)
        );
        assert_eq!(rank("llvm -mcpu=znver3"), Some(1));
        assert_eq!(rank(""), Some(1));
        assert_eq!(rank("llvm -mtriple=aarch64-linux-gnu"), None);
        assert_eq!(rank("cuda"), None);
    }
}
