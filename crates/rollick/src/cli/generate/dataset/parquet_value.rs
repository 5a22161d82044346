//! Writes a Parquet row as JSON. The library's values lack part of their type, so the schema is
//! walked beside them.

use base64::prelude::{BASE64_STANDARD, Engine};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde::Serialize;
use serde::de::IgnoredAny;

use super::json::compact;
use crate::cli::generate::row::MAX_ROW_BYTES;
use crate::cli::lines::json_problem;

const NANOS_A_DAY: i128 = 86_400_000_000_000;

/// `in_prompt` says of each column whether it goes to the chat template.
pub fn row_to_json(row: &Row, schema: &Type, in_prompt: &[bool]) -> Result<String, String> {
    let columns = row.get_column_iter().zip(schema.get_fields()).zip(in_prompt);
    let json = join(['{', '}'], columns, |(((name, field), column), &in_prompt)| {
        let value = to_json(field, column, in_prompt).map_err(|e| format!("`{name}`: {e}"))?;
        Ok(format!("{}:{value}", json(name)))
    })?;
    if json.len() > MAX_ROW_BYTES {
        return Err(format!("it is over the limit of {} MiB", MAX_ROW_BYTES >> 20));
    }
    Ok(json)
}

fn to_json(field: &Field, column: &Type, in_prompt: bool) -> Result<String, String> {
    let info = column.get_basic_info();
    Ok(match field {
        Field::Group(row) => {
            // Arrow gives each message and tool the keys of all the others, with nulls in them.
            let members = (row.get_column_iter().zip(column.get_fields()))
                .filter(|((_, field), _)| !(in_prompt && **field == Field::Null));
            join(['{', '}'], members, |((name, field), column)| {
                Ok(format!("{}:{}", json(name), to_json(field, column, in_prompt)?))
            })?
        }
        Field::ListInternal(list) => {
            let (items, element) = elements(list.elements(), column);
            join(['[', ']'], items, |item| to_json(item, element, in_prompt))?
        }
        Field::MapInternal(map) => join(['{', '}'], map.entries(), |(key, value)| {
            let pair = column.get_fields()[0].get_fields();
            let key = to_json(key, &pair[0], in_prompt)?;
            let key = if key.starts_with('"') { key } else { json(&key) };
            Ok(format!("{key}:{}", to_json(value, &pair[1], in_prompt)?))
        })?,
        Field::Str(text) if info.converted_type() == ConvertedType::JSON => {
            serde_json::from_str::<IgnoredAny>(text).map_err(|e| json_problem(text, &e))?;
            compact(text)
        }
        Field::Str(text) => json(text),
        Field::Bytes(bytes) => match (info.logical_type_ref(), bytes.data()) {
            (Some(LogicalType::Uuid), bytes) => uuid(bytes),
            // Some writers do not mark their strings as text.
            (_, bytes) if in_prompt => {
                json(str::from_utf8(bytes).map_err(|_| "it is binary, and not UTF-8 text")?)
            }
            (_, bytes) => json(BASE64_STANDARD.encode(bytes)),
        },
        Field::Float16(value) => float(value.to_f32()),
        Field::Float(value) => float(*value),
        Field::Double(value) => float(*value),
        // A string, since JSON tools would round a number.
        Field::Decimal(_) => json(field.to_string().trim_end_matches('.')),
        Field::Date(_) => json(field.to_string()),
        Field::TimeMillis(count) => json(time(nanos(*count, &TimeUnit::MILLIS))),
        Field::TimeMicros(count) => json(time(nanos(*count, &TimeUnit::MICROS))),
        Field::TimestampMillis(count) => timestamp(nanos(*count, &TimeUnit::MILLIS), column),
        Field::TimestampMicros(count) => timestamp(nanos(*count, &TimeUnit::MICROS), column),
        Field::Long(count) => match info.logical_type_ref() {
            Some(LogicalType::Time(of)) => json(time(nanos(*count, &of.unit))),
            Some(LogicalType::Timestamp(of)) => timestamp(nanos(*count, &of.unit), column),
            _ => count.to_string(),
        },
        Field::Null
        | Field::Bool(_)
        | Field::Byte(_)
        | Field::Short(_)
        | Field::Int(_)
        | Field::UByte(_)
        | Field::UShort(_)
        | Field::UInt(_)
        | Field::ULong(_) => field.to_string(),
    })
}

/// A list's items and their type, in each of the layouts that the Parquet format allows.
fn elements<'a>(items: &'a [Field], column: &'a Type) -> (&'a [Field], &'a Type) {
    let is_wrapper = matches!(
        column.get_basic_info().converted_type(),
        ConvertedType::LIST | ConvertedType::MAP | ConvertedType::MAP_KEY_VALUE
    );
    if !is_wrapper {
        return (items, column);
    }
    let repeated = &*column.get_fields()[0];
    let is_element = repeated.is_primitive()
        || repeated.get_fields().len() > 1
        || repeated.name() == "array"
        || repeated.name().ends_with("_tuple");
    let holds_lists = repeated.get_basic_info().converted_type() == ConvertedType::LIST;
    match items {
        _ if holds_lists || !is_element => (items, &repeated.get_fields()[0]),
        // The library wraps a list of the older, two-level layout in a second one.
        [Field::ListInternal(list)] => (list.elements(), repeated),
        _ => (items, repeated),
    }
}

fn join<T>(
    [open, close]: [char; 2],
    items: impl IntoIterator<Item = T>,
    write: impl FnMut(T) -> Result<String, String>,
) -> Result<String, String> {
    let items = items.into_iter().map(write).collect::<Result<Vec<_>, _>>()?;
    Ok(format!("{open}{}{close}", items.join(",")))
}

fn json(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("strings and numbers are JSON")
}

/// NaN is how tables mark a missing number, so it is null.
fn float<T: Serialize + Copy + Into<f64>>(value: T) -> String {
    match value.into() {
        f64::INFINITY => json("Infinity"),
        f64::NEG_INFINITY => json("-Infinity"),
        _ => json(value),
    }
}

fn uuid(bytes: &[u8]) -> String {
    let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    json([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}

fn nanos(count: impl Into<i128>, unit: &TimeUnit) -> i128 {
    count.into()
        * match unit {
            TimeUnit::MILLIS => 1_000_000,
            TimeUnit::MICROS => 1_000,
            TimeUnit::NANOS => 1,
        }
}

fn time(nanos: i128) -> String {
    let (seconds, fraction) = (nanos / 1_000_000_000, format!(".{:09}", nanos % 1_000_000_000));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// ISO 8601, with a `Z` if the column is in UTC.
fn timestamp(nanos: i128, column: &Type) -> String {
    let info = column.get_basic_info();
    let is_utc = match info.logical_type_ref() {
        Some(LogicalType::Timestamp(of)) => of.is_adjusted_to_u_t_c,
        _ => info.converted_type() != ConvertedType::NONE,
    };
    let Ok(day) = nanos.div_euclid(NANOS_A_DAY).try_into().map(Field::Date) else {
        // Some databases write their infinite times as the largest count.
        return json(if nanos > 0 { "Infinity" } else { "-Infinity" });
    };
    json(format!("{day}T{}{}", time(nanos.rem_euclid(NANOS_A_DAY)), if is_utc { "Z" } else { "" }))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use parquet::data_type::Int32Type;
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use parquet::file::writer::SerializedFileWriter;
    use parquet::schema::parser::parse_message_type;

    use super::row_to_json;

    /// pyarrow cannot write these; Avro's and Protocol Buffers' writers do.
    #[test]
    fn lists_in_the_older_layouts_keep_their_depth() {
        for (column, expected) in [
            ("repeated int32 a;", "[1,2]"),
            ("required group a (LIST) { repeated int32 array; }", "[1,2]"),
            ("repeated group a { required int32 b; }", r#"[{"b":1},{"b":2}]"#),
            (
                "required group a (LIST) { repeated group array { required int32 b; } }",
                r#"[{"b":1},{"b":2}]"#,
            ),
        ] {
            let schema =
                Arc::new(parse_message_type(&format!("message m {{ {column} }}")).unwrap());
            let file = tempfile::tempfile().unwrap();
            let mut writer =
                SerializedFileWriter::new(&file, schema.clone(), Arc::default()).unwrap();
            let mut group = writer.next_row_group().unwrap();
            let mut leaf = group.next_column().unwrap().unwrap();
            leaf.typed::<Int32Type>()
                .write_batch(&[1, 2], Some(&[1, 1, 0]), Some(&[0, 1, 0]))
                .unwrap();
            leaf.close().unwrap();
            group.close().unwrap();
            writer.close().unwrap();

            let reader = SerializedFileReader::new(file).unwrap();
            let rows = reader.get_row_iter(None).unwrap();
            let rows = rows.map(|row| row_to_json(&row.unwrap(), &schema, &[false]).unwrap());
            let expected = [format!(r#"{{"a":{expected}}}"#), r#"{"a":[]}"#.into()];
            assert_eq!(rows.collect::<Vec<_>>(), expected, "{column}");
        }
    }
}
