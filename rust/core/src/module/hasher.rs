//! Hashes a module's nodes: all of them for its identity, or only its computation for its key.

use foldhash::HashMap;
use sha2::{Digest, Sha256};

use super::table::{index, last_part, number, Table};
use crate::json::{self, as_list, field, Value};

const MAX_DEPTH: usize = 1000;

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

type Hash = [u8; 32];

/// Hashes nodes by content, so that neither their order nor their sharing matters.
pub(super) struct Hasher<'a> {
    table: Table<'a>,
    /// When hashing only the computation: the buffers that older releases keep apart from their
    /// parameters. `None` when hashing everything.
    buffers: Option<&'a HashMap<usize, usize>>,
    done: Vec<Option<Hash>>,
    variables: u64,
}

impl<'a> Hasher<'a> {
    pub(super) fn new(table: Table<'a>, buffers: Option<&'a HashMap<usize, usize>>) -> Self {
        Self {
            table,
            buffers,
            done: vec![None; table.nodes.len()],
            variables: 0,
        }
    }

    pub(super) fn node(&mut self, node: usize, depth: usize) -> Option<Hash> {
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
