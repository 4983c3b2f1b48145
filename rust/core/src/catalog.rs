//! The distinct workloads, targets and modules of a log, each decoded once and given a number.

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::json::{self, as_list, Cursor, Value};
use crate::key::{plain, Key};
use crate::line::Layout;
use crate::module::Module;
use crate::target::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    AutoTvm,
    Ansor,
    MetaSchedule,
}

impl Format {
    pub const NAMES: [&'static str; 3] = ["autotvm", "ansor", "metaschedule"];
}

pub struct Workload {
    pub format: Format,
    /// The key as it was first spelled.
    pub text: String,
}

/// A MetaSchedule workload line.
pub struct SavedModule {
    pub module: Module,
    pub workload: u32,
    pub line: Vec<u8>,
}

/// What records must share to be rivals. Modules that differ can share a key, so both count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub workload: u32,
    pub module: Option<u32>,
    pub target: u32,
}

/// Stands for a text in the tables here, which would otherwise hold each key three times over.
pub(crate) fn fingerprint(text: &[u8]) -> u128 {
    xxhash_rust::xxh3::xxh3_128(text)
}

/// Numbers by fingerprint, which is kept as bytes so that an entry needs no padding.
type Known = HashMap<[u8; 16], u32>;

/// Everything that many records share, so that a row need only hold the number of its task.
#[derive(Default)]
pub struct Catalog {
    pub workloads: Vec<Workload>,
    pub targets: Vec<Target>,
    pub modules: Vec<SavedModule>,
    pub tasks: Vec<Task>,
    workload_ids: [Known; 3],
    target_ids: HashMap<String, u32>,
    module_ids: HashMap<String, u32>,
    /// Most workloads have one task, which is found here without hashing.
    first_tasks: Vec<Option<u32>>,
    later_tasks: HashMap<Task, u32>,
    /// From spellings in the log, so that a repeat costs one look-up.
    target_spellings: Known,
    head_spellings: [Known; 3],
}

/// What two keys of `format` share exactly when that format holds them equal.
fn identity(format: Format, key: &str) -> [u8; 16] {
    let text = match format {
        // AutoTVM does not flatten.
        Format::AutoTvm => json::respace(key.as_bytes(), ["0", "1"]).unwrap_or_else(|| {
            json::parse(key.as_bytes()).map_or(key.into(), |value| json::dump(&plain(&value)))
        }),
        _ => Key::decode(key).identity(),
    };
    fingerprint(text.as_bytes()).to_le_bytes()
}

/// The items of a list that has been checked, and that may lack its end.
fn items(list: &[u8]) -> SmallVec<[&[u8]; 6]> {
    let (mut cursor, mut items) = (Cursor::new(list), SmallVec::new());
    while cursor.eat(if items.is_empty() { b'[' } else { b',' }) {
        let (_, start) = (cursor.peek(), cursor.at);
        if cursor.value().is_err() {
            break;
        }
        items.push(&list[start..cursor.at]);
    }
    items
}

/// An AutoTVM key in its usual spacing, and its identity, from a list that has been checked.
fn autotvm_key(list: Vec<u8>) -> Result<(String, [u8; 16]), String> {
    // As tuners write it, a key is its own identity.
    if json::is_respaced(&list) {
        let identity = fingerprint(&list).to_le_bytes();
        let key = String::from_utf8(list).map_err(|error| error.to_string())?;
        return Ok((key, identity));
    }
    let key = match json::respace(&list, ["false", "true"]) {
        Some(key) => key,
        None => json::dump(&json::parse(&list)?),
    };
    let identity = identity(Format::AutoTvm, &key);
    Ok((key, identity))
}

fn push<T>(items: &mut Vec<T>, item: T) -> u32 {
    items.push(item);
    (items.len() - 1) as u32
}

impl Catalog {
    /// The workloads that `key` names exactly: at most one of each format.
    pub fn exact(&self, key: &str) -> Vec<u32> {
        let formats = [Format::AutoTvm, Format::Ansor, Format::MetaSchedule].into_iter();
        formats
            .filter(|&f| !self.workload_ids[f as usize].is_empty())
            .filter_map(|f| {
                self.workload_ids[f as usize]
                    .get(&identity(f, key))
                    .copied()
            })
            .collect()
    }

    pub(crate) fn workload(&mut self, format: Format, key: &str) -> u32 {
        self.identified_workload(format, (key.into(), identity(format, key)))
    }

    fn identified_workload(&mut self, format: Format, (text, identity): (String, [u8; 16])) -> u32 {
        let entry = self.workload_ids[format as usize].entry(identity);
        *entry.or_insert_with(|| push(&mut self.workloads, Workload { format, text }))
    }

    pub(crate) fn target(&mut self, spelling: &[u8], print: u128) -> Result<u32, String> {
        if let Some(&known) = self.target_spellings.get(&print.to_le_bytes()) {
            return Ok(known);
        }
        let target = Target::from_json(&json::parse(spelling)?)?;
        let entry = self.target_ids.entry(target.text());
        let id = *entry.or_insert_with(|| push(&mut self.targets, target));
        self.target_spellings.insert(print.to_le_bytes(), id);
        Ok(id)
    }

    pub fn module(&mut self, module: Module, line: &[u8]) -> u32 {
        let workload = self.workload(Format::MetaSchedule, &module.key);
        let entry = self.module_ids.entry(module.identity.clone());
        *entry.or_insert_with(|| {
            push(
                &mut self.modules,
                SavedModule {
                    module,
                    workload,
                    line: line.into(),
                },
            )
        })
    }

    pub(crate) fn task(&mut self, task: Task) -> u32 {
        self.first_tasks.resize(self.workloads.len(), None);
        let first = *self.first_tasks[task.workload as usize]
            .get_or_insert_with(|| push(&mut self.tasks, task));
        if self.tasks[first as usize] == task {
            return first;
        }
        let entry = self.later_tasks.entry(task);
        *entry.or_insert_with(|| push(&mut self.tasks, task))
    }

    /// The task of an AutoTVM or Ansor record.
    pub(crate) fn task_of_head(
        &mut self,
        layout: Layout,
        head: &[u8],
        print: u128,
    ) -> Result<u32, String> {
        let slot = match layout {
            Layout::Ansor => 0,
            Layout::AutoTvm => 1,
            Layout::OldAutoTvm | Layout::MetaSchedule(_) => 2,
        };
        if let Some(&known) = self.head_spellings[slot].get(&print.to_le_bytes()) {
            return Ok(known);
        }
        let (format, key, target) = match (layout, &items(head)[..]) {
            (Layout::Ansor, &[key @ [b'"', ..], target, ..]) => {
                let key = json::as_str(&json::parse(key)?)
                    .unwrap_or_default()
                    .to_owned();
                let identity = identity(Format::Ansor, &key);
                (Format::Ansor, (key, identity), target)
            }
            (Layout::Ansor, _) => return Err("expected a task: a workload key and a target".into()),
            (Layout::OldAutoTvm, &[target, _, _, _, workload @ [b'[', ..]]) => {
                (Format::AutoTvm, autotvm_key(workload.into())?, target)
            }
            (_, &[target, name @ [b'"', ..], [b'[', args @ ..], _, ..]) => {
                let comma: &[u8] = if args.trim_ascii() == b"]" {
                    b""
                } else {
                    b", "
                };
                (
                    Format::AutoTvm,
                    autotvm_key([b"[", name, comma, args].concat())?,
                    target,
                )
            }
            _ => return Err("expected an input: a target, a task name and its arguments".into()),
        };
        let target = self.target(target, fingerprint(target))?;
        let workload = self.identified_workload(format, key);
        let task = self.task(Task {
            workload,
            module: None,
            target,
        });
        self.head_spellings[slot].insert(print.to_le_bytes(), task);
        Ok(task)
    }

    /// A workload for a MetaSchedule record whose workload file is missing. Nothing says what it
    /// computes, so its name matches no other file's. The shapes are the record's own.
    pub(crate) fn unknown_workload(&mut self, name: String, record: &[u8]) -> u32 {
        let parsed = json::parse(record).unwrap_or(Value::Null);
        let args = as_list(&parsed).and_then(|outer| as_list(as_list(outer.get(1)?)?.get(3)?));
        let mut key = vec![Value::Str(name.into())];
        for arg in args.unwrap_or_default() {
            if let Some([_, dtype, shape]) = as_list(arg) {
                key.extend([shape.clone(), dtype.clone()]);
            }
        }
        self.workload(
            Format::MetaSchedule,
            &json::dump(&Value::Array(Arc::new(key))),
        )
    }
}
