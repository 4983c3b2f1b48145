//! The selection rule: which records answer a query, and in what order.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::collections::BTreeMap;

use crate::catalog::Format;
use crate::index::Index;
use crate::key::Key;
use crate::log::Log;
use crate::target::Target;

#[derive(Clone, Copy, Default)]
pub struct Query<'a> {
    /// A key, or just a name. Without it every workload is asked for.
    pub workload: Option<&'a str>,
    pub target: Option<&'a Target>,
    pub format: Option<Format>,
    /// Also take records of workloads whose sizes divide the wanted ones.
    pub compatible: bool,
    /// Also take records of another kind of target, after all others.
    pub any_kind: bool,
    /// How many records to give for each workload asked for.
    pub top: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    pub row: u32,
    pub factor: f64,
    /// See [`Target::distance`].
    pub distance: u8,
    is_exact: bool,
    scaled_s: f64,
}

impl Hit {
    fn order(&self, other: &Self) -> Ordering {
        let class = |hit: &Self| (hit.distance == 2, !hit.is_exact, hit.distance);
        class(self)
            .cmp(&class(other))
            .then(self.scaled_s.total_cmp(&other.scaled_s))
            .then(self.factor.total_cmp(&other.factor))
            .then(self.row.cmp(&other.row))
    }
}

/// A query, and how far each target is from its own, worked out when first needed.
struct Asked<'a> {
    query: &'a Query<'a>,
    distances: Vec<OnceCell<u8>>,
}

/// Answers queries about the log it was built from, which must not have changed since.
pub struct Selector {
    pub index: Index,
    /// The successful rows and their costs, by workload, then target, then cost, then position.
    /// Flat arrays, because a compatible query spends its time on cache misses.
    ranked: Vec<(u32, f64)>,
    /// Each target of each workload, and its part of `ranked`.
    runs: Vec<(u32, std::ops::Range<u32>)>,
    /// Where each workload's part of `runs` starts, and where the last one ends.
    starts: Vec<u32>,
}

impl Selector {
    pub fn new(log: &Log) -> Self {
        let mut entries: Vec<_> = (0..)
            .zip(&log.store.rows)
            .filter(|(_, row)| row.outcome.is_ok())
            .map(|(position, row): (u32, _)| {
                let task = log.catalog.tasks[row.task as usize];
                // The bits of positive floats sort as the floats do.
                (
                    task.workload,
                    task.target,
                    row.outcome.mean_s.to_bits(),
                    position,
                )
            })
            .collect();
        entries.sort_unstable();
        let (mut runs, mut starts) = (Vec::new(), Vec::new());
        let mut start = 0;
        for run in entries.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            starts.resize(run[0].0 as usize + 1, runs.len() as u32);
            runs.push((run[0].1, start..start + run.len() as u32));
            start += run.len() as u32;
        }
        starts.resize(log.catalog.workloads.len() + 1, runs.len() as u32);
        let ranked = entries
            .iter()
            .map(|entry| (entry.3, f64::from_bits(entry.2)))
            .collect();
        Self {
            index: Index::new(&log.catalog.workloads),
            ranked,
            runs,
            starts,
        }
    }

    /// For a key, its best records. For a name or none, those of each such workload in turn, and
    /// of each of its targets if the query has none.
    pub fn best(&self, log: &Log, query: &Query<'_>) -> Vec<Hit> {
        let asked = &Asked {
            query,
            distances: vec![OnceCell::new(); log.catalog.targets.len()],
        };
        let workloads = match query.workload.map(|text| (text, Key::decode(text))) {
            Some((text, key)) if key.args.is_some() => {
                return self.best_for_key(log, asked, text, &key)
            }
            Some((_, name)) => self.index.named(&name).to_vec(),
            None => (0..log.catalog.workloads.len() as u32).collect(),
        };
        let mut found = Vec::new();
        for workload in workloads {
            let mut rivals = BTreeMap::<_, Vec<_>>::new();
            for (target, hit) in self.hits(log, asked, workload, 1.0, true) {
                rivals
                    .entry(query.target.is_none().then_some(target))
                    .or_default()
                    .push(hit);
            }
            found.extend(rivals.into_values().flat_map(|hits| first(hits, query.top)));
        }
        found
    }

    fn best_for_key(&self, log: &Log, asked: &Asked<'_>, text: &str, key: &Key) -> Vec<Hit> {
        let query = asked.query;
        let exact = log.catalog.exact(text);
        let mut hits = Vec::new();
        for &workload in &exact {
            hits.extend(
                self.hits(log, asked, workload, 1.0, true)
                    .map(|found| found.1),
            );
        }
        if query.compatible {
            for (workload, factor) in self.index.compatible(&log.catalog.workloads, key) {
                if !exact.contains(&workload) {
                    hits.extend(
                        self.hits(log, asked, workload, factor, false)
                            .map(|found| found.1),
                    );
                }
            }
        }
        first(hits, query.top)
    }

    /// The leading records of one workload for each target that the query allows.
    fn hits<'a>(
        &'a self,
        log: &'a Log,
        Asked { query, distances }: &'a Asked<'_>,
        workload: u32,
        factor: f64,
        is_exact: bool,
    ) -> impl Iterator<Item = (u32, Hit)> + 'a {
        let is_wanted = query
            .format
            .is_none_or(|f| f == log.catalog.workloads[workload as usize].format);
        let [start, end] = [0, 1].map(|next| self.starts[workload as usize + next] as usize);
        self.runs[start..end].iter().flat_map(move |(target, run)| {
            let tuned = &log.catalog.targets[*target as usize];
            let distance = *distances[*target as usize]
                .get_or_init(|| query.target.map_or(0, |wanted| tuned.distance(wanted)));
            let count = if is_wanted && (distance < 2 || query.any_kind) {
                query.top
            } else {
                0
            };
            self.ranked[run.start as usize..run.end as usize]
                .iter()
                .take(count)
                .map(move |&(row, mean_s)| {
                    let scaled_s = mean_s * factor;
                    (
                        *target,
                        Hit {
                            row,
                            factor,
                            distance,
                            is_exact,
                            scaled_s,
                        },
                    )
                })
        })
    }
}

fn first(mut hits: Vec<Hit>, count: usize) -> Vec<Hit> {
    if count < hits.len() {
        hits.select_nth_unstable_by(count, Hit::order);
        hits.truncate(count);
    }
    hits.sort_unstable_by(Hit::order);
    hits
}

/// The successful rows of `modules` that can be compiled for `target`, best first.
pub fn rank_for_compiling(log: &Log, modules: &[u32], target: Option<&Target>) -> Vec<u32> {
    let targets = &log.catalog.targets;
    let ranks: Vec<_> = targets
        .iter()
        .map(|tuned| target.map_or(Some(0), |t| tuned.rank(t)))
        .collect();
    let mut entries = Vec::new();
    for (position, row) in (0u32..).zip(&log.store.rows) {
        let task = log.catalog.tasks[row.task as usize];
        if row.outcome.is_ok() && task.module.is_some_and(|module| modules.contains(&module)) {
            let rank = ranks[task.target as usize];
            entries.extend(rank.map(|rank| (rank, row.outcome.mean_s.to_bits(), position)));
        }
    }
    entries.sort_unstable();
    entries.into_iter().map(|entry| entry.2).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::tests::{ansor, read};
    use crate::store::Keep;

    #[test]
    fn kind_comes_first_then_key_then_device_then_cost() {
        let text = [
            ansor("[\"f\", 8]", "cuda", 0.1),
            ansor("[\"f\", 2]", "llvm -mcpu=skylake", 1.0),
            ansor("[\"f\", 4]", "llvm -mcpu=skylake", 2.0),
            ansor("[\"f\", 8]", "llvm", 8.0),
            ansor("[\"f\", 8]", "llvm -mcpu=skylake", 9.0),
        ];
        let log = read(&text.concat(), Keep::All);
        let target = Target::parse("llvm -mcpu=skylake").unwrap();
        let (workload, target) = (Some("[\"f\", 8]"), Some(&target));
        let query = Query {
            workload,
            target,
            compatible: true,
            any_kind: true,
            top: 9,
            format: None,
        };
        let rows: Vec<_> = Selector::new(&log)
            .best(&log, &query)
            .iter()
            .map(|h| h.row)
            .collect();
        assert_eq!(rows, [4, 3, 2, 1, 0]);
    }
}
