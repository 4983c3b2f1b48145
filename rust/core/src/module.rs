//! Reads a MetaSchedule workload, a TVM module saved as a table of nodes, without TVM.
//!
//! Both hashes made here are stored in databases. Any change to what they cover needs a new
//! [`KEY_VERSION`] and a new version of the notes file.

use std::sync::Arc;

use base64::Engine;
use foldhash::HashMap;
use sha2::{Digest, Sha256};

use crate::json::{self, as_list, as_str, field, Value};

const KEY_VERSION: &str = "ms1";
const MAX_DEPTH: usize = 1000;
/// A thread's stack that holds that depth, even without optimisation.
pub(crate) const STACK_BYTES: usize = 16 << 20;

/// The fields that make up a computation. Extents, regions, names and hints are not among them.
const COMPUTATION_FIELDS: [&str; 27] = [
    "params",
    "alloc_buffers",
    "iter_values",
    "iter_vars",
    "loop_var",
    "var",
    "op",
    "args",
    "a",
    "b",
    "base",
    "stride",
    "vectors",
    "condition",
    "true_value",
    "false_value",
    "buffer",
    "source",
    "indices",
    "value",
    "predicate",
    "block",
    "init",
    "body",
    "seq",
    "then_case",
    "else_case",
];
/// Fields that hold a number or a word itself, where others hold the index of a node.
const INLINE_FIELDS: [&str; 9] = [
    "buffer_type",
    "column",
    "data_alignment",
    "device_type_int",
    "iter_type",
    "kind",
    "line",
    "ndim",
    "offset_factor",
];

#[derive(Clone, Debug)]
pub struct Module {
    /// `["ms1:<hash of the computation>", shape, dtype, shape, dtype, ...]`.
    pub key: String,
    /// Equal only for modules that every trace treats alike: sizes and block names count.
    pub identity: String,
    pub tvm_version: String,
}

impl Module {
    pub fn from_line(line: &[u8]) -> Result<Self, String> {
        let damaged = |why: &str| format!("a damaged MetaSchedule workload: {why}");
        let pair = json::parse(line).map_err(|why| damaged(&why))?;
        let Some([Value::Str(_), Value::Str(encoded)]) = as_list(&pair) else {
            return Err("expected a MetaSchedule workload, a list of two strings".into());
        };
        let decoded = base64::engine::general_purpose::STANDARD.decode(encoded.as_bytes());
        let decoded = decoded.map_err(|_| damaged("it is not base64"))?;
        let text = match decoded.split_first_chunk() {
            Some((length, text)) if u64::from_le_bytes(*length) == text.len() as u64 => text,
            _ => return Err(damaged("it is not as long as it says")),
        };
        let graph = json::parse(text).map_err(|why| damaged(&why))?;
        Self::from_graph(&graph).ok_or_else(|| {
            damaged("its nodes do not form a module, or nest more than 1000 levels deep")
        })
    }

    fn from_graph(graph: &Value<'_>) -> Option<Self> {
        let table = Table::new(as_list(field(graph, "nodes")?)?);
        let root = index(field(graph, "root_index").or(field(graph, "root"))?)?;
        let about = field(graph, "metadata").or(field(graph, "attrs"));
        let tvm_version = about.and_then(|about| as_str(field(about, "tvm_version")?));

        let mut whole = Hasher::new(table, None);
        let mut identity = whole.node(root, 0)?.to_vec();
        identity.extend(
            field(graph, "b64ndarrays")
                .map(json::dump)
                .unwrap_or_default()
                .bytes(),
        );
        let identity = hex(&Sha256::digest(identity)[..16]);

        let key = match table.entry_function(root)? {
            Some(function) => table.key(function)?,
            None => vec![Value::Str(format!("{KEY_VERSION}:{identity}").into())],
        };
        let key = json::dump(&Value::Array(Arc::new(key)));
        Some(Self {
            key,
            identity,
            tvm_version: tvm_version.unwrap_or("unknown").into(),
        })
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Releases up to 0.21 write every number as a string.
fn number(value: &Value<'_>) -> Option<i64> {
    match value {
        Value::Int(number) => Some(*number),
        _ => as_str(value)?.parse().ok(),
    }
}

fn index(value: &Value<'_>) -> Option<usize> {
    number(value)?.try_into().ok()
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The node table, behind accessors that hide how each release lays it out.
#[derive(Clone, Copy)]
struct Table<'a> {
    nodes: &'a [Value<'a>],
    /// From 0.27, an integer constant's value is a node of its own.
    boxes_integers: bool,
}

impl<'a> Table<'a> {
    fn new(nodes: &'a [Value<'a>]) -> Self {
        let mut table = Self {
            nodes,
            boxes_integers: false,
        };
        let boxed = |node| table.kind(index(table.field(node, "value")?)?);
        let mut constants = (0..nodes.len()).filter(|&node| table.kind(node) == Some("IntImm"));
        table.boxes_integers = constants.all(|node| boxed(node) == Some("int"));
        table
    }

    fn type_name(self, node: usize) -> Option<&'a str> {
        let node = self.nodes.get(node)?;
        as_str(field(node, "type").or(field(node, "type_key"))?)
    }

    fn kind(self, node: usize) -> Option<&'a str> {
        Some(match last_part(self.type_name(node)?) {
            "" => "None",
            "SBlock" => "Block",
            "SBlockRealize" => "BlockRealize",
            "TensorLoad" => "BufferLoad",
            "SizeVar" => "Var",
            kind => kind,
        })
    }

    fn data(self, node: usize) -> Option<&'a Value<'a>> {
        ["data", "attrs", "repr_str", "repr_b64"]
            .iter()
            .find_map(|name| field(self.nodes.get(node)?, name))
    }

    fn field(self, node: usize, name: &str) -> Option<&'a Value<'a>> {
        field(self.data(node)?, name)
    }

    fn child(self, node: usize, name: &str) -> Option<usize> {
        index(self.field(node, name)?).filter(|&child| self.kind(child) != Some("None"))
    }

    fn items(self, node: usize) -> Option<Vec<usize>> {
        self.data(node)
            .map_or(Some(&[][..]), as_list)?
            .iter()
            .map(index)
            .collect()
    }

    fn text(self, node: usize) -> Option<&'a str> {
        as_str(self.data(node)?)
    }

    /// The kernel called `main`, or else the first. The inner `None` means there is no kernel.
    fn entry_function(self, root: usize) -> Option<Option<usize>> {
        let functions = self.items(self.child(root, "functions")?)?;
        let kernels = functions
            .chunks_exact(2)
            .filter(|pair| self.kind(pair[1]) == Some("PrimFunc"));
        let name = |global| self.text(self.child(global, "name_hint")?);
        Some(
            kernels
                .min_by_key(|pair| (name(pair[0]) != Some("main"), name(pair[0])))
                .map(|p| p[1]),
        )
    }

    /// The node with the shape and dtype of `node`, if that is a buffer.
    fn buffer(self, node: usize) -> Option<usize> {
        let described = if self.kind(node)? == "Var" {
            self.child(node, "ty")?
        } else {
            node
        };
        matches!(self.kind(described)?, "Buffer" | "BufferType").then_some(described)
    }

    fn dtype(self, node: usize) -> Option<&'a str> {
        let mut node = node;
        // From an expression to its type, and from there to the type of its elements.
        for _ in 0..3 {
            match self.field(node, "dtype").or(self.field(node, "ty"))? {
                Value::Str(dtype) => return Some(dtype),
                other => node = index(other)?,
            }
        }
        None
    }

    fn dimension(self, node: usize) -> Option<i64> {
        let value = self
            .field(node, "value")
            .filter(|_| self.kind(node) == Some("IntImm"))?;
        match self.boxes_integers {
            true => number(self.data(index(value)?)?),
            false => number(value),
        }
    }

    fn key(self, function: usize) -> Option<Vec<Value<'a>>> {
        let buffer_map = self
            .child(function, "buffer_map")
            .map_or(Some(vec![]), |map| self.items(map))?;
        let buffers = buffer_map
            .chunks_exact(2)
            .map(|pair| (pair[0], pair[1]))
            .collect();
        let mut hasher = Hasher::new(self, Some(&buffers));
        let hash = hex(&hasher.node(function, 0)?[..8]);
        let mut key = vec![Value::Str(format!("{KEY_VERSION}:{hash}").into())];
        for param in self.items(self.child(function, "params")?)? {
            let buffer = self.buffer(*buffers.get(&param).unwrap_or(&param));
            let shape = buffer.map_or(Some(vec![]), |buffer| {
                self.items(self.child(buffer, "shape")?)
            })?;
            let sizes = shape.iter().map(|&size| {
                self.dimension(size)
                    .map_or(Value::Str("?".into()), Value::Int)
            });
            key.push(Value::Array(Arc::new(sizes.collect())));
            key.push(Value::Str(
                self.dtype(buffer.unwrap_or(param))
                    .unwrap_or("handle")
                    .into(),
            ));
        }
        Some(key)
    }
}

type Hash = [u8; 32];

/// Hashes nodes by content, so that neither their order nor their sharing matters.
struct Hasher<'a> {
    table: Table<'a>,
    /// When hashing only the computation: the buffers that older releases keep apart from their
    /// parameters. `None` when hashing everything.
    buffers: Option<&'a HashMap<usize, usize>>,
    done: Vec<Option<Hash>>,
    variables: u64,
}

impl<'a> Hasher<'a> {
    fn new(table: Table<'a>, buffers: Option<&'a HashMap<usize, usize>>) -> Self {
        Self {
            table,
            buffers,
            done: vec![None; table.nodes.len()],
            variables: 0,
        }
    }

    fn node(&mut self, node: usize, depth: usize) -> Option<Hash> {
        let node = *self
            .buffers
            .and_then(|buffers| buffers.get(&node))
            .unwrap_or(&node);
        if let Some(hash) = self.done.get(node)? {
            return Some(*hash);
        }
        if depth > MAX_DEPTH {
            return None;
        }
        let mut content = Vec::new();
        if matches!(self.table.kind(node)?, "Var" | "Buffer") {
            // A variable is known by when it first appears, not by its name.
            self.variables += 1;
            content.extend(self.variables.to_le_bytes());
        }
        match self.buffers {
            Some(_) => self.computation(node, depth + 1, &mut content)?,
            None => self.everything(node, depth + 1, &mut content)?,
        }
        self.done[node] = Some(Sha256::digest(content).into());
        self.done[node]
    }

    fn computation(&mut self, node: usize, depth: usize, out: &mut Vec<u8>) -> Option<()> {
        let table = self.table;
        if let Some(buffer) = table.buffer(node) {
            out.extend(
                format!(
                    "buffer {}",
                    table.items(table.child(buffer, "shape")?)?.len()
                )
                .bytes(),
            );
            return Some(());
        }
        let kind = table.kind(node)?;
        out.extend(kind.bytes());
        match kind {
            // Sizes hide in constants too: in bounds checks, in strides, in a mean's divisor.
            "IntImm" | "FloatImm" | "Var" => return Some(()),
            "Op" => out.extend(last_part(table.text(node)?).bytes()),
            "Cast" => out.extend(table.dtype(node).unwrap_or_default().bytes()),
            "IterVar" => out.extend(number(table.field(node, "iter_type")?)?.to_le_bytes()),
            "Array" => {
                for item in table.items(node)? {
                    out.extend(self.node(item, depth)?);
                }
            }
            _ => {}
        }
        for name in COMPUTATION_FIELDS {
            if let Some(child) = table.child(node, name) {
                out.extend(if name == "source" { "buffer" } else { name }.bytes());
                out.extend(self.node(child, depth)?);
            }
        }
        Some(())
    }

    fn everything(&mut self, node: usize, depth: usize, out: &mut Vec<u8>) -> Option<()> {
        let table = self.table;
        let kind = table.kind(node)?;
        out.extend(table.type_name(node)?.bytes());
        match (kind, table.data(node)) {
            (_, None) => {}
            ("Array", _) => {
                for item in table.items(node)? {
                    out.extend(self.node(item, depth)?);
                }
            }
            ("Map" | "Dict", _) => {
                let items = table.items(node)?.into_iter();
                let hashes = items
                    .map(|item| self.node(item, depth))
                    .collect::<Option<Vec<_>>>()?;
                let mut entries: Vec<Vec<u8>> =
                    match field(&table.nodes[node], "keys").and_then(as_list) {
                        Some(keys) => keys
                            .iter()
                            .zip(&hashes)
                            .map(|(key, hash)| [json::dump(key).as_bytes(), hash].concat())
                            .collect(),
                        None => hashes.chunks(2).map(<[Hash]>::concat).collect(),
                    };
                entries.sort();
                out.extend(entries.concat());
            }
            (_, Some(Value::Object(fields))) => {
                for (name, value) in fields.iter() {
                    if name == "span"
                        || name == "source_map"
                        || name == "name" && matches!(kind, "Var" | "Buffer")
                    {
                        continue;
                    }
                    let is_constant =
                        kind == "FloatImm" || kind == "IntImm" && !table.boxes_integers;
                    let is_inline =
                        INLINE_FIELDS.contains(&name.as_ref()) || is_constant && name == "value";
                    out.extend(name.bytes());
                    match index(value)
                        .filter(|&child| !is_inline && child < table.nodes.len() && child != node)
                    {
                        Some(child) => out.extend(self.node(child, depth)?),
                        None => out.extend(json::dump(value).bytes()),
                    }
                }
            }
            (_, Some(value)) => out.extend(json::dump(value).bytes()),
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn module(graph: &str) -> Result<Module, String> {
        let framed = [&(graph.len() as u64).to_le_bytes(), graph.as_bytes()].concat();
        let encoded = base64::engine::general_purpose::STANDARD.encode(framed);
        Module::from_line(format!("[\"1\",\"{encoded}\"]").as_bytes())
    }

    #[test]
    fn a_table_that_loops_or_points_outside_is_refused() {
        for items in ["[2]", "[9]"] {
            let graph = format!(
                r#"{{"root_index": 1, "nodes": [{{"type": "None"}},
                {{"type": "ir.IRModule", "data": {{"functions": 2}}}},
                {{"type": "ffi.Array", "data": {items}}}]}}"#
            );
            let parser = std::thread::Builder::new().stack_size(STACK_BYTES);
            let refusal = parser.spawn(move || module(&graph).unwrap_err()).unwrap();
            assert!(refusal.join().unwrap().contains("do not form a module"));
        }
    }
}
