use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rollick_text::{TextOptions, TextStream, Tokenizer};
use serde_json::{Value, json};

use crate::folder::*;

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<Tokenizer>();
    crosses_threads::<TextStream>();
};

fn stops(stop: &[&str]) -> TextOptions {
    TextOptions { stop: stop.iter().map(|&stop| stop.into()).collect(), ..Default::default() }
}

fn stream(file: Value, prompt: &[u32], options: TextOptions) -> TextStream {
    TextStream::new(load(file, &[]), prompt, Arc::new(options))
}

/// The whole text, and the stop string with the number of tokens that it took.
fn run(mut stream: TextStream, ids: &[u32]) -> (String, Option<(String, usize)>) {
    let (mut text, mut stop) = (String::new(), None);
    for (&id, count) in ids.iter().zip(1..) {
        stop = stop.or(stream.push(id).unwrap().map(|stop| (stop.to_owned(), count)));
        text += &stream.take();
    }
    (text + &stream.finish(), stop)
}

fn stopped(text: &str, stop: &str, count: usize) -> (String, Option<(String, usize)>) {
    (text.into(), Some((stop.into(), count)))
}

fn random_ids(rng: &mut Rng, with_bad_bytes: bool) -> Vec<u32> {
    let piece = |_| match rng.u8(..4) {
        0 => vec![rng.u32(BOS..=UNKNOWN)],
        1 if with_bad_bytes => vec![rng.u32(..256)],
        2 if with_bad_bytes => ids(&"😀".as_bytes()[..rng.usize(1..4)]),
        _ => ids(rng.choice(["a", "b", " ", "é", "€", "😀", "\u{FFFD}"]).unwrap()),
    };
    (0..12).flat_map(piece).collect()
}

#[test]
fn streamed_and_one_shot_text_equal_the_librarys() {
    let mut metaspace = sentencepiece();
    metaspace["decoder"] = json!({"type": "Metaspace", "replacement": "▁"});
    let mut rng = Rng::with_seed(1);
    for (file, with_bad_bytes) in
        [(byte_level(), true), (sentencepiece(), false), (metaspace, false)]
    {
        let library: tokenizers::Tokenizer = file.to_string().parse().unwrap();
        let tokenizer = load(file, &[]);
        for _ in 0..2000 {
            let (ids, skip_special_tokens) = (random_ids(&mut rng, with_bad_bytes), rng.bool());
            let expected = library.decode(&ids, skip_special_tokens).unwrap();
            assert_eq!(tokenizer.decode(&ids, skip_special_tokens).unwrap(), expected);
            let options = Arc::new(TextOptions { skip_special_tokens, ..Default::default() });
            assert_eq!(run(TextStream::new(tokenizer.clone(), &[], options), &ids).0, expected);
        }
    }
}

#[test]
fn stops_agree_with_a_search_of_the_whole_text() {
    let mut rng = Rng::with_seed(2);
    for file in [byte_level(), sentencepiece()] {
        let tokenizer = load(file, &[]);
        for _ in 0..2000 {
            let ids = random_ids(&mut rng, true);
            let pool =
                ["a", "ab", "aa", "b h", "é", "a€", "😀😀", "ba", "i.", "s>", "b", "h", " hi"];
            let options = Arc::new(TextOptions {
                min_tokens: rng.usize(..12),
                skip_special_tokens: rng.bool(),
                include_stop_str_in_output: rng.bool(),
                ..stops(&rng.choose_multiple(pool, 3))
            });
            let text =
                |count| tokenizer.decode(&ids[..count], options.skip_special_tokens).unwrap();
            let first_stop = (options.min_tokens + 1..=ids.len()).find_map(|count| {
                let old_len = text(count - 1).trim_end_matches('\u{FFFD}').len();
                let text = text(count);
                let (start, stop) = (text.char_indices())
                    .flat_map(|(start, _)| options.stop.iter().map(move |stop| (start, stop)))
                    .filter(|(at, stop)| {
                        at + stop.len() > old_len && text[*at..].starts_with(*stop)
                    })
                    .min_by_key(|&(at, stop)| {
                        (at + stop.len(), options.stop.iter().position(|other| other == stop))
                    })?;
                let kept = if options.include_stop_str_in_output { stop.len() } else { 0 };
                Some(stopped(&text[..start + kept], stop, count))
            });
            let stream = TextStream::new(tokenizer.clone(), &[], options.clone());
            assert_eq!(run(stream, &ids), first_stop.unwrap_or((text(ids.len()), None)));
        }
    }
}

#[test]
fn a_bad_fallback_byte_spares_its_neighbours() {
    let text = load(sentencepiece(), &[]).decode(&ids(b"\xC3\xA9\xF0\x9F\n"), true).unwrap();
    assert_eq!(text, "é\u{FFFD}\u{FFFD}\n");
}

#[test]
fn a_sentencepiece_completion_keeps_its_leading_space() {
    let text = |prompt: &[u32]| run(stream(sentencepiece(), prompt, stops(&[])), &[HI]).0;
    assert_eq!(text(&[&[AB][..], &[EOS; 40]].concat()), " hi");
    assert_eq!(text(&[BOS]), "hi");
}

#[test]
fn only_half_characters_and_starts_of_stop_strings_are_held_back() {
    let mut stream = stream(byte_level(), &[], stops(&["aab"]));
    let takes = ids("éaaax").into_iter().map(|id| {
        stream.push(id).unwrap();
        stream.take()
    });
    assert_eq!(takes.collect::<Vec<_>>(), ["", "é", "", "", "a", "aax"]);
}

#[test]
fn offsets_count_the_text_as_it_was_sent() {
    let mut file = sentencepiece();
    file["normalizer"] = serde_json::json!({"type": "Lowercase"});
    file["pre_tokenizer"] = serde_json::json!({"type": "Metaspace", "replacement": "▁"});
    file["model"] = serde_json::json!({
        "type": "WordLevel", "unk_token": "▁one", "vocab": {"▁one": 0, "▁two": 1, "▁three": 2},
    });
    assert_eq!(load(file, &[]).text_offsets("One two three", true).unwrap(), [0, 0, 3, 7]);
}

#[test]
fn of_two_stops_in_a_token_the_first_to_end_wins_and_then_the_first_listed() {
    let ids = [AB, HI, AB];
    for (stop, by_end, by_start) in [
        (["", " hi", "h"], ("ab ", "h"), ("ab", " hi")),
        (["", " ", "b h"], ("ab", " "), ("a", "b h")),
        (["", "i", "hi"], ("ab h", "i"), ("ab ", "hi")),
        (["", "hi", "i"], ("ab ", "hi"), ("ab ", "hi")),
    ] {
        let stream = || stream(byte_level(), &[], stops(&stop));
        assert_eq!(run(stream(), &ids), stopped(by_end.0, by_end.1, 2));
        let earlier = stream().preferring_first_start();
        assert_eq!(run(earlier, &ids), stopped(by_start.0, by_start.1, 2));
    }
}

#[test]
fn a_stop_is_found_in_a_token_that_begins_a_character() {
    let stream = stream(byte_level(), &[], stops(&["."]));
    assert_eq!(run(stream, &[AB, ODD, 0xA9]), stopped("ab", ".", 2));
}

#[test]
fn a_stop_within_min_tokens_does_not_count_later() {
    let stream = stream(byte_level(), &[], TextOptions { min_tokens: 2, ..stops(&["."]) });
    assert_eq!(run(stream, &ids("x.y.")), stopped("x.y", ".", 4));
}

#[test]
fn a_skipped_special_token_is_no_stop_string() {
    let stop = |skip_special_tokens| {
        let options = TextOptions { skip_special_tokens, ..stops(&["</s>"]) };
        run(stream(byte_level(), &[], options), &[AB, EOS])
    };
    assert_eq!(stop(true), ("ab".into(), None));
    assert_eq!(stop(false), stopped("ab", "</s>", 2));
}

#[test]
fn long_runs_of_junk_take_linear_time() {
    for file in [byte_level(), sentencepiece()] {
        for id in [0x80, 0xF0, ODD, EOS, UNKNOWN] {
            let mut stream = stream(file.clone(), &[AB], stops(&["\u{FFFD}!"]));
            let start = Instant::now();
            for _ in 0..100_000 {
                assert_eq!(stream.push(id).unwrap(), None);
            }
            // Far above linear time on a busy machine, and far below quadratic.
            assert!(start.elapsed() < Duration::from_secs(10), "id {id}");
        }
    }
}
