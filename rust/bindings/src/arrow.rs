//! The rows of a log as an Arrow stream.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{
    ArrayRef, BooleanArray, DictionaryArray, Float64Array, Int32Array, Int64Array, RecordBatch,
    RecordBatchIterator, StringArray,
};
use arrow_schema::ArrowError;
use tunebook_core::catalog::Format;
use tunebook_core::log::Log;
use tunebook_core::outcome::Status;
use tunebook_core::store::Row;

/// A column of text, given as positions in `words`. Repeated words are stored once, as pandas needs.
fn labels<S: AsRef<str>>(
    words: impl IntoIterator<Item = S>,
    positions: impl Iterator<Item = Option<usize>>,
) -> Result<ArrayRef, ArrowError> {
    let words: Vec<S> = words.into_iter().collect();
    let (mut distinct, mut codes) = (Vec::new(), HashMap::new());
    let code_of: Vec<i32> = words
        .iter()
        .map(|word| {
            *codes.entry(word.as_ref()).or_insert_with(|| {
                distinct.push(word.as_ref());
                distinct.len() as i32 - 1
            })
        })
        .collect();
    let keys: Int32Array = positions.map(|position| Some(code_of[position?])).collect();
    Ok(Arc::new(DictionaryArray::try_new(
        keys,
        Arc::new(StringArray::from(distinct)),
    )?))
}

/// `failures` has the reasons that notes give for some rows, in place of their status.
pub fn stream(
    log: &Log,
    failures: &HashMap<usize, String>,
) -> Result<FFI_ArrowArrayStream, ArrowError> {
    let (catalog, rows) = (&log.catalog, || log.store.rows.iter());
    let task = |row: &Row| catalog.tasks[row.task as usize];
    let format = |row: &Row| catalog.workloads[task(row).workload as usize].format;
    let floats = |get: fn(&Row) -> Option<f64>| Arc::new(rows().map(get).collect::<Float64Array>());

    let mut reasons = Status::NAMES.to_vec();
    let mut reason_of: Vec<_> = rows()
        .map(|r| (!r.outcome.is_ok()).then_some(r.outcome.status.0.into()))
        .collect();
    for (&row, reason) in failures {
        reason_of[row] = Some(reasons.len());
        reasons.push(reason);
    }
    let columns: [(&str, ArrayRef); 9] = [
        (
            "file",
            labels(
                log.files.iter().map(|f| f.to_string_lossy()),
                rows().map(|r| Some(r.file as usize)),
            )?,
        ),
        (
            "line",
            Arc::new(Int64Array::from_iter_values(
                rows().map(|row| row.line as i64),
            )),
        ),
        (
            "format",
            labels(Format::NAMES, rows().map(|row| Some(format(row) as usize)))?,
        ),
        (
            "workload",
            labels(
                catalog.workloads.iter().map(|w| &w.text),
                rows().map(|r| Some(task(r).workload as usize)),
            )?,
        ),
        (
            "target",
            labels(
                catalog.targets.iter().map(|t| t.text()),
                rows().map(|r| Some(task(r).target as usize)),
            )?,
        ),
        (
            "cost_s",
            floats(|row| row.outcome.is_ok().then_some(row.outcome.mean_s)),
        ),
        (
            "failed",
            Arc::new(
                rows()
                    .map(|row| Some(!row.outcome.is_ok()))
                    .collect::<BooleanArray>(),
            ),
        ),
        ("failure", labels(reasons, reason_of.into_iter())?),
        (
            "timestamp",
            floats(|row| Some(row.outcome.timestamp).filter(|time| time.is_finite())),
        ),
    ];
    let batch =
        RecordBatch::try_from_iter_with_nullable(columns.map(|(name, array)| (name, array, true)))?;
    let schema = batch.schema();
    Ok(FFI_ArrowArrayStream::new(Box::new(
        RecordBatchIterator::new([Ok(batch)], schema),
    )))
}
