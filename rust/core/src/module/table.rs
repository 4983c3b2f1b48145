//! The table of nodes that a module is saved as, in the layouts of every TVM release.

use crate::json::{as_list, as_str, field, Value};

/// Releases up to 0.21 write every number as a string.
pub(super) fn number(value: &Value<'_>) -> Option<i64> {
    match value {
        Value::Int(number) => Some(*number),
        _ => as_str(value)?.parse().ok(),
    }
}

pub(super) fn index(value: &Value<'_>) -> Option<usize> {
    number(value)?.try_into().ok()
}

pub(super) fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The node table, behind accessors that hide how each release lays it out.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub nodes: &'a [Value<'a>],
    /// From 0.27, an integer constant's value is a node of its own.
    pub boxes_integers: bool,
}

impl<'a> Table<'a> {
    pub(super) fn new(nodes: &'a [Value<'a>]) -> Self {
        let mut table = Self {
            nodes,
            boxes_integers: false,
        };
        let boxed = |node| table.kind(index(table.field(node, "value")?)?);
        let mut constants = (0..nodes.len()).filter(|&node| table.kind(node) == Some("IntImm"));
        table.boxes_integers = constants.all(|node| boxed(node) == Some("int"));
        table
    }

    pub(super) fn type_name(self, node: usize) -> Option<&'a str> {
        let node = self.nodes.get(node)?;
        as_str(field(node, "type").or(field(node, "type_key"))?)
    }

    pub(super) fn kind(self, node: usize) -> Option<&'a str> {
        Some(match last_part(self.type_name(node)?) {
            "" => "None",
            "SBlock" => "Block",
            "SBlockRealize" => "BlockRealize",
            "TensorLoad" => "BufferLoad",
            "SizeVar" => "Var",
            kind => kind,
        })
    }

    pub(super) fn data(self, node: usize) -> Option<&'a Value<'a>> {
        ["data", "attrs", "repr_str", "repr_b64"]
            .iter()
            .find_map(|name| field(self.nodes.get(node)?, name))
    }

    pub(super) fn field(self, node: usize, name: &str) -> Option<&'a Value<'a>> {
        field(self.data(node)?, name)
    }

    pub(super) fn child(self, node: usize, name: &str) -> Option<usize> {
        index(self.field(node, name)?).filter(|&child| self.kind(child) != Some("None"))
    }

    pub(super) fn items(self, node: usize) -> Option<Vec<usize>> {
        self.data(node)
            .map_or(Some(&[][..]), as_list)?
            .iter()
            .map(index)
            .collect()
    }

    pub(super) fn text(self, node: usize) -> Option<&'a str> {
        as_str(self.data(node)?)
    }

    /// The kernel called `main`, or else the first. The inner `None` means there is no kernel.
    pub(super) fn entry_function(self, root: usize) -> Option<Option<usize>> {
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
    pub(super) fn buffer(self, node: usize) -> Option<usize> {
        let described = if self.kind(node)? == "Var" {
            self.child(node, "ty")?
        } else {
            node
        };
        matches!(self.kind(described)?, "Buffer" | "BufferType").then_some(described)
    }

    pub(super) fn dtype(self, node: usize) -> Option<&'a str> {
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

    pub(super) fn dimension(self, node: usize) -> Option<i64> {
        let value = self
            .field(node, "value")
            .filter(|_| self.kind(node) == Some("IntImm"))?;
        match self.boxes_integers {
            true => number(self.data(index(value)?)?),
            false => number(value),
        }
    }
}
