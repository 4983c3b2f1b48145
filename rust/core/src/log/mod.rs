//! One table of records, from files of any format. [`reading`] fills it.

mod reading;

use std::path::{Path, PathBuf};

use foldhash::HashMap;

use crate::catalog::Catalog;
use crate::error::BadLine;
use crate::store::{Keep, Store};
use crate::texts::Texts;

/// So many zero bytes in a row are a hole, and not one damaged character.
const HOLE_BYTES: usize = 16;

/// A file to read.
pub struct Source<'a> {
    /// `-` is standard input.
    pub path: &'a Path,
    /// Where to read from, whatever the working directory is by then.
    pub absolute: &'a Path,
    /// Read in place of the file.
    pub content: Option<&'a [u8]>,
    /// How many of the file's lines came before `content`.
    pub lines_before: u64,
    /// Whether this is one of a database's two files, and so a log even if no line is whole.
    /// Its records refer to the workloads read since [`Log::restart_numbering`].
    pub in_database: bool,
}

/// What a file held besides records.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    pub lines: u64,
    /// Blank lines and comments.
    pub fillers: u64,
    pub bad_lines: u64,
}

/// The records of any number of files, with their workloads, targets and damaged lines.
pub struct Log {
    pub catalog: Catalog,
    pub store: Store,
    pub files: Vec<PathBuf>,
    pub bad_lines: Vec<BadLine>,
    pub bad_line_count: u64,
    /// For each file, the number of every damaged line, listed or not.
    pub damaged_lines: HashMap<PathBuf, Vec<u64>>,
    /// The module on each line of the current workload file; `None` where that is damaged.
    pub numbering: Vec<Option<u32>>,
    /// The first number that a hole in the current workload file has made uncertain.
    hole_at: Option<usize>,
    absolute_files: Vec<PathBuf>,
    file_ids: HashMap<PathBuf, u32>,
    strict: bool,
}

impl Log {
    pub fn new(keep: Keep, strict: bool) -> Self {
        Self {
            catalog: Catalog::default(),
            store: Store::new(keep),
            files: Vec::new(),
            bad_lines: Vec::new(),
            bad_line_count: 0,
            damaged_lines: HashMap::default(),
            numbering: Vec::new(),
            hole_at: None,
            absolute_files: Vec::new(),
            file_ids: HashMap::default(),
            strict,
        }
    }

    pub fn restart_numbering(&mut self) {
        self.numbering.clear();
        self.hole_at = None;
    }

    /// Looks for a hole in a damaged line of a workload file. A crash can leave zero bytes in
    /// place of any number of lines, so the workloads after them have no certain number.
    pub fn note_hole(&mut self, text: &[u8]) {
        if memchr::memmem::find(text, &[0; HOLE_BYTES]).is_some() {
            self.hole_at.get_or_insert(self.numbering.len());
        }
    }

    /// Forgets the records. Workloads, targets and modules keep their numbers.
    pub fn clear(&mut self) {
        self.store = Store::new(self.store.keep);
        (self.bad_lines, self.bad_line_count) = (Vec::new(), 0);
        self.damaged_lines.clear();
        self.restart_numbering();
    }

    pub fn texts(&self) -> Texts<'_> {
        Texts::new(&self.absolute_files)
    }

    /// The module that a record means by `number`; `None` in a log that has no workloads.
    pub(crate) fn module_numbered(
        &self,
        number: u32,
        in_database: bool,
    ) -> Result<Option<u32>, String> {
        match self.numbering.get(number as usize) {
            _ if self.hole_at.is_some_and(|at| number as usize >= at) => Err(format!(
                "its workload, number {number}, is in or after a hole in the workload file"
            )),
            Some(&Some(module)) => Ok(Some(module)),
            Some(None) => Err(format!("its workload, number {number}, is damaged")),
            None if self.numbering.is_empty() && !in_database => Ok(None),
            None => Err(format!(
                "its workload, number {number}, is not in the workload file"
            )),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn ansor(key: &str, target: &str, cost_s: f64) -> String {
        format!("{{\"i\": [[{key:?}, {target:?}], [[], []]], \"r\": [[{cost_s}], 0, 1, 1]}}\n")
    }

    pub fn read(text: &str, keep: Keep) -> Log {
        let (path, content) = (Path::new("log"), Some(text.as_bytes()));
        let source = Source {
            path,
            absolute: path,
            content,
            lines_before: 0,
            in_database: false,
        };
        let mut log = Log::new(keep, false);
        log.read(&source, &|_| true).unwrap();
        log.store.settle();
        log
    }

    #[test]
    fn lines_keep_their_order_across_blocks_and_threads() {
        let text: String = (1..=40_000)
            .map(|n| ansor("[\"f\"]", "llvm", f64::from(n)))
            .collect();
        let log = read(&text, Keep::All);
        assert_eq!(log.store.rows.len(), 40_000);
        assert!(log
            .store
            .rows
            .iter()
            .all(|row| row.outcome.mean_s == row.line as f64));
    }

    #[test]
    fn only_the_best_distinct_records_are_kept() {
        let text = [3.0, 1.0, 1.0, 1e10, 2.0]
            .map(|cost_s| ansor("[\"f\"]", "llvm", cost_s))
            .concat();
        let lines: Vec<_> = read(&text, Keep::Best(2))
            .store
            .rows
            .iter()
            .map(|r| r.line)
            .collect();
        assert_eq!(lines, [2, 5]);
    }
}
