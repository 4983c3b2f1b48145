//! Reads a MetaSchedule workload, a TVM module saved as a table of nodes, without TVM.
//!
//! Both hashes made here are stored in databases. Any change to what they cover needs a new
//! [`KEY_VERSION`] and a new version of the notes file.

mod hasher;
mod table;

use std::sync::Arc;

use base64::Engine;
use sha2::{Digest, Sha256};

use self::hasher::Hasher;
use self::table::{index, Table};
use crate::json::{self, as_list, as_str, field, Value};

const KEY_VERSION: &str = "ms1";
/// A thread's stack that holds the deepest module that is accepted, even without optimisation.
pub(crate) const STACK_BYTES: usize = 16 << 20;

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
            Some(function) => kernel_key(table, function)?,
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

/// A kernel's key: the hash of its computation, then each parameter's shape and dtype.
fn kernel_key<'a>(table: Table<'a>, function: usize) -> Option<Vec<Value<'a>>> {
    let buffer_map = table
        .child(function, "buffer_map")
        .map_or(Some(vec![]), |map| table.items(map))?;
    let buffers = buffer_map
        .chunks_exact(2)
        .map(|pair| (pair[0], pair[1]))
        .collect();
    let mut hasher = Hasher::new(table, Some(&buffers));
    let hash = hex(&hasher.node(function, 0)?[..8]);
    let mut key = vec![Value::Str(format!("{KEY_VERSION}:{hash}").into())];
    for param in table.items(table.child(function, "params")?)? {
        let buffer = table.buffer(*buffers.get(&param).unwrap_or(&param));
        let shape = buffer.map_or(Some(vec![]), |buffer| {
            table.items(table.child(buffer, "shape")?)
        })?;
        let sizes = shape.iter().map(|&size| {
            table
                .dimension(size)
                .map_or(Value::Str("?".into()), Value::Int)
        });
        key.push(Value::Array(Arc::new(sizes.collect())));
        key.push(Value::Str(
            table
                .dtype(buffer.unwrap_or(param))
                .unwrap_or("handle")
                .into(),
        ));
    }
    Some(key)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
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
