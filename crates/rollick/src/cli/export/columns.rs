//! Splits lines into Parquet's columns.
//!
//! A column holds the values at one leaf of the schema. With each goes a definition level, which
//! says how much of its path is not null, and a repetition level, which says which list goes on.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;
use parquet::basic::{Compression, LogicalType, Repetition, Type as Physical, ZstdLevel};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{Type, TypePtr};

use super::shape::{Node, Shape};

/// A row group ends when its lines have this many bytes.
const GROUP_BYTES: usize = 16 << 20;

pub struct Writer<'a> {
    file: SerializedFileWriter<&'a File>,
    shape: Shape,
    columns: Vec<Column>,
    bytes: usize,
}

/// Of the lists of values, it uses the one for its type.
#[derive(Default)]
struct Column {
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    bools: Vec<bool>,
    integers: Vec<i64>,
    singles: Vec<f32>,
    doubles: Vec<f64>,
    texts: Vec<ByteArray>,
}

#[derive(Clone, Copy, Default)]
struct Levels {
    definition: i16,
    repetition: i16,
    /// How many lists the value is in.
    lists: i16,
}

impl<'a> Writer<'a> {
    /// `shape` has admitted every line that will be pushed.
    pub fn new(file: &'a File, shape: Shape) -> Result<Self> {
        let Shape::Struct(members) = &shape else { unreachable!("a line is an object") };
        let schema = Type::group_type_builder("rollout").with_fields(fields(members)?).build()?;
        let properties =
            WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
        let file = SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))?;
        let columns = (0..shape.columns()).map(|_| Column::default()).collect();
        Ok(Self { file, shape, columns, bytes: 0 })
    }

    pub fn push(&mut self, line: &str) -> Result<()> {
        // The row itself is never null, so it has no level.
        split(line, &self.shape, Levels { definition: -1, ..Levels::default() }, &mut self.columns);
        self.bytes += line.len();
        if self.bytes >= GROUP_BYTES { self.end_group() } else { Ok(()) }
    }

    pub fn close(mut self) -> Result<()> {
        if self.bytes > 0 {
            self.end_group()?;
        }
        self.file.close()?;
        Ok(())
    }

    fn end_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for column in self.columns.iter_mut().map(std::mem::take) {
            let mut writer = group.next_column()?.expect("the schema has the shape's columns");
            let (defs, reps) = (Some(&column.definitions[..]), Some(&column.repetitions[..]));
            match writer.untyped() {
                ColumnWriter::BoolColumnWriter(w) => w.write_batch(&column.bools, defs, reps),
                ColumnWriter::Int32ColumnWriter(w) => w.write_batch(&[], defs, reps),
                ColumnWriter::Int64ColumnWriter(w) => w.write_batch(&column.integers, defs, reps),
                ColumnWriter::FloatColumnWriter(w) => w.write_batch(&column.singles, defs, reps),
                ColumnWriter::DoubleColumnWriter(w) => w.write_batch(&column.doubles, defs, reps),
                ColumnWriter::ByteArrayColumnWriter(w) => w.write_batch(&column.texts, defs, reps),
                _ => unreachable!("no shape has this type"),
            }?;
            writer.close()?;
        }
        group.close()?;
        self.bytes = 0;
        Ok(())
    }
}

fn fields(members: &[(String, Shape)]) -> Result<Vec<TypePtr>> {
    members.iter().map(|(name, shape)| field(name, shape)).collect()
}

fn field(name: &str, shape: &Shape) -> Result<TypePtr> {
    let leaf = |physical, logical| {
        let leaf = Type::primitive_type_builder(name, physical).with_logical_type(logical);
        leaf.with_repetition(Repetition::OPTIONAL).build()
    };
    let group = || Type::group_type_builder(name).with_repetition(Repetition::OPTIONAL);
    Ok(Arc::new(match shape {
        Shape::Null => leaf(Physical::INT32, Some(LogicalType::Unknown)),
        Shape::Bool => leaf(Physical::BOOLEAN, None),
        Shape::Integer { .. } => leaf(Physical::INT64, None),
        Shape::Single => leaf(Physical::FLOAT, None),
        Shape::Double => leaf(Physical::DOUBLE, None),
        Shape::Text => leaf(Physical::BYTE_ARRAY, Some(LogicalType::String)),
        Shape::List(item) => {
            let list = Type::group_type_builder("list").with_repetition(Repetition::REPEATED);
            let list = Arc::new(list.with_fields(vec![field("element", item)?]).build()?);
            group().with_logical_type(Some(LogicalType::List)).with_fields(vec![list]).build()
        }
        Shape::Struct(members) if !members.is_empty() => {
            group().with_fields(fields(members)?).build()
        }
        // Parquet has no struct without members.
        Shape::Struct(_) | Shape::Json => leaf(Physical::BYTE_ARRAY, Some(LogicalType::Json)),
    }?))
}

/// Adds `json` to the `columns` of its shape. `levels` are those of what holds it.
fn split(json: &str, shape: &Shape, levels: Levels, columns: &mut [Column]) {
    let own = Levels { definition: levels.definition + 1, ..levels };
    let column = &mut columns[0];
    match (shape, Node::parse(json)) {
        (_, Node::Null) => return mark(columns, levels),
        (Shape::List(_), Node::List(items)) if items.is_empty() => {}
        (Shape::List(item), Node::List(items)) => {
            let lists = own.lists + 1;
            let mut inside = Levels { definition: own.definition + 1, lists, ..own };
            for value in items {
                split(value.get(), item, inside, columns);
                inside.repetition = lists;
            }
            return;
        }
        (Shape::Struct(members), Node::Object(entries)) if !members.is_empty() => {
            let mut rest = columns;
            for (name, member) in members {
                let value = entries.iter().find(|(key, _)| key == name);
                let columns = rest.split_off_mut(..member.columns()).expect("one for each leaf");
                split(value.map_or("null", |(_, value)| value.get()), member, own, columns);
            }
            return;
        }
        (Shape::Struct(_) | Shape::Json, _) => column.texts.push(json.into()),
        (Shape::Bool, Node::Bool(value)) => column.bools.push(value),
        (Shape::Integer { .. }, Node::Integer(value)) => column.integers.push(value),
        // From the text, since rounding through an f64 can change the last bit.
        (Shape::Single, _) => column.singles.push(json.parse().expect("it is a number")),
        (Shape::Double, Node::Integer(value)) => column.doubles.push(value as f64),
        (Shape::Double, Node::Float(value)) => column.doubles.push(value),
        (Shape::Text, Node::Text(text)) => column.texts.push(text.into_bytes().into()),
        _ => unreachable!("the shape has admitted the value"),
    }
    mark(columns, own);
}

fn mark(columns: &mut [Column], levels: Levels) {
    for column in columns {
        column.definitions.push(levels.definition);
        column.repetitions.push(levels.repetition);
    }
}
