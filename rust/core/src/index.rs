//! Finds the workloads that are compatible with a key without looking at the others.
//!
//! The keys of one name form a tree with a level for each argument. A search follows only the
//! branches whose value divides the wanted one.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use foldhash::HashMap;

use crate::catalog::Workload;
use crate::json::{self, Value};
use crate::key::{plain, ratio, Key};

#[derive(Default)]
struct Node {
    /// Branches for positive integers, in order.
    sizes: Vec<(i64, u32)>,
    others: Vec<(Value<'static>, u32)>,
    workloads: Vec<u32>,
}

#[derive(Default)]
struct Family {
    workloads: Vec<u32>,
    /// Built by the first search for this name. The root comes first.
    tree: OnceLock<Vec<Node>>,
}

pub struct Index {
    families: HashMap<String, Family>,
}

fn name_of(key: &Key) -> String {
    json::dump(&plain(&key.name))
}

impl Index {
    pub fn new(workloads: &[Workload]) -> Self {
        let mut families = HashMap::<_, Family>::default();
        for (id, workload) in (0..).zip(workloads) {
            families
                .entry(name_of(&Key::decode(&workload.text)))
                .or_default()
                .workloads
                .push(id);
        }
        Self { families }
    }

    /// The workloads with the name of `key`, whatever their arguments.
    pub fn named(&self, key: &Key) -> &[u32] {
        self.families
            .get(&name_of(key))
            .map_or(&[], |family| &family.workloads)
    }

    /// Each of `workloads`, as given to [`Self::new`], with a finite factor, and that factor.
    pub fn compatible(&self, workloads: &[Workload], wanted: &Key) -> Vec<(u32, f64)> {
        let Some(family) = self.families.get(&name_of(wanted)) else {
            return Vec::new();
        };
        let tree = family
            .tree
            .get_or_init(|| grow(workloads, &family.workloads));
        let mut level = vec![(0, 1.0)];
        for arg in wanted.args() {
            let mut next = Vec::new();
            for (node, factor) in level {
                let node: &Node = &tree[node as usize];
                let mut follow = |value: &Value<'static>, child: u32| {
                    next.extend(ratio(arg, value).map(|share| (child, factor * share)));
                };
                node.others
                    .iter()
                    .for_each(|(value, child)| follow(value, *child));
                each_candidate(&node.sizes, arg, |size, child| {
                    follow(&Value::Int(size), child)
                });
            }
            level = next;
        }
        let ends = level
            .into_iter()
            .filter(|&(_, factor)| factor > 0.0 && factor.is_finite());
        ends.flat_map(|(node, factor)| {
            tree[node as usize]
                .workloads
                .iter()
                .map(move |&w| (w, factor))
        })
        .collect()
    }
}

/// Visits at least the branches whose size divides `wanted`.
fn each_candidate(sizes: &[(i64, u32)], wanted: &Value<'_>, mut visit: impl FnMut(i64, u32)) {
    let &Value::Int(wanted @ 1..) = wanted else {
        return sizes.iter().for_each(|&(size, child)| visit(size, child));
    };
    let sizes = &sizes[..sizes.partition_point(|branch| branch.0 <= wanted)];
    let root = wanted.isqrt();
    if sizes.len() as i64 <= root {
        return sizes.iter().for_each(|&(size, child)| visit(size, child));
    }
    // With so many branches it is quicker to list the divisors.
    for small in (1..=root).filter(|small| wanted % small == 0) {
        let large = Some(wanted / small).filter(|&large| large != small);
        for divisor in std::iter::once(small).chain(large) {
            if let Ok(found) = sizes.binary_search_by_key(&divisor, |branch| branch.0) {
                visit(divisor, sizes[found].1);
            }
        }
    }
}

fn grow(workloads: &[Workload], members: &[u32]) -> Vec<Node> {
    let mut tree = vec![Node::default()];
    let mut branches = BTreeMap::new();
    for &member in members {
        let mut node = 0;
        for arg in Key::decode(&workloads[member as usize].text).args() {
            node = *branches.entry((node, json::dump(arg))).or_insert_with(|| {
                let child = tree.len() as u32;
                match arg {
                    &Value::Int(size @ 1..) => tree[node as usize].sizes.push((size, child)),
                    _ => tree[node as usize].others.push((arg.clone(), child)),
                }
                tree.push(Node::default());
                child
            });
        }
        tree[node as usize].workloads.push(member);
    }
    tree.iter_mut().for_each(|node| node.sizes.sort_unstable());
    tree
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Format;

    #[test]
    fn finds_what_a_scan_finds() {
        let odd = ["-2", "2.5", "4.0", "true", "\"a\"", "null"].map(String::from);
        let values: Vec<_> = (0..=20).map(|size| size.to_string()).chain(odd).collect();
        let texts = values
            .iter()
            .flat_map(|a| values.iter().map(move |b| format!("[\"f\", {a}, {b}]")));
        let workloads: Vec<_> = texts
            .map(|text| Workload {
                format: Format::Ansor,
                text,
            })
            .collect();
        let keys: Vec<_> = workloads
            .iter()
            .map(|workload| Key::decode(&workload.text))
            .collect();
        let index = Index::new(&workloads);
        for wanted in &keys {
            let factors = (0..).zip(keys.iter().map(|key| wanted.factor(key)));
            let scanned: Vec<_> = factors.filter(|(_, factor)| factor.is_finite()).collect();
            let mut found = index.compatible(&workloads, wanted);
            found.sort_by_key(|hit| hit.0);
            assert_eq!(found, scanned, "{wanted:?}");
        }
    }
}
