//! The sampling flags, which follow from the list of parameters.

use std::ops::Deref;

use anyhow::{Result, anyhow, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use rollick_core::{Effect, Field, Parameter};

use crate::cli::rollout::Params;
use crate::{
    Engine, EngineConfig, Limits, LogprobsMode, Request, RequestError, SamplingParams,
    StructuredOutputs,
};

pub struct SamplingFlags {
    params: SamplingParams,
    /// The first that was given, of those that change only what a rollout file holds.
    file_only: Option<&'static str>,
}

impl Deref for SamplingFlags {
    type Target = SamplingParams;

    fn deref(&self) -> &SamplingParams {
        &self.params
    }
}

/// `None` for the parameters that a flag cannot spell.
fn arg(Parameter { name, help, effect, value }: &Parameter) -> Option<Arg> {
    let heading = if *effect == Effect::Text { "Sampling" } else { "More in the rollout file" };
    let help = help.trim_end_matches('.');
    let arg = Arg::new(name).long(&*name.replace('_', "-").leak()).help(help).help_heading(heading);
    let with_default = |default: &dyn ToString| {
        let arg = arg.clone().short(Some('n').filter(|_| *name == "n"));
        arg.help(format!("{help} [default: {}]", default.to_string()))
    };
    let list = |value_name| arg.clone().value_name(value_name).action(ArgAction::Append);
    Some(match value {
        Field::Switch(true) | Field::IdRows(_) => return None,
        Field::Switch(false) => arg.action(ArgAction::SetTrue),
        Field::Count(k) if *name == "top_k" => {
            with_default(k).value_name("K").value_parser(parse_top_k)
        }
        Field::Count(count) => with_default(count).value_name("N").value_parser(value_parser!(u32)),
        Field::Number(number) => {
            with_default(number).value_name("X").value_parser(value_parser!(f32))
        }
        Field::OptionalCount(_) => arg.value_name("N").value_parser(value_parser!(u32)),
        Field::Seed(_) => arg.value_name("SEED").value_parser(value_parser!(u64)),
        Field::Strings(_) => {
            list("TEXT").allow_hyphen_values(true).help(format!("{help}. Repeat the flag for more"))
        }
        Field::Ids(_) | Field::OptionalIds(_) => {
            list("ID,...").value_delimiter(',').value_parser(value_parser!(u32))
        }
        Field::Biases(_) => list("ID=BIAS,...").value_delimiter(',').value_parser(parse_bias),
        Field::Mode(_) => {
            let modes = PossibleValuesParser::new([
                PossibleValue::new("raw").alias("raw_logprobs"),
                PossibleValue::new("processed").alias("processed_logprobs"),
                PossibleValue::new("scaled"),
            ]);
            let modes = modes.try_map(|name| serde_json::from_value::<LogprobsMode>(name.into()));
            with_default(&"raw").value_name("MODE").value_parser(modes)
        }
        Field::Structure(_) => {
            let parse = |json: &str| serde_json::from_str::<StructuredOutputs>(json);
            arg.value_name("JSON").value_parser(parse)
        }
    })
}

impl clap::Args for SamplingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(SamplingParams::default().parameters().iter().filter_map(arg))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for SamplingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Self { params: SamplingParams::default(), file_only: None };
        flags.update_from_arg_matches(matches).map(|()| flags)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        fn all<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, name: &str) -> Vec<T> {
            matches.get_many(name).into_iter().flatten().cloned().collect()
        }
        let is_given = |name: &str| {
            matches.try_contains_id(name).unwrap_or(false)
                && matches.value_source(name) == Some(clap::parser::ValueSource::CommandLine)
        };
        let given = self.params.parameters().into_iter().filter(|own| is_given(own.name));
        for Parameter { name, effect, value, .. } in given {
            self.file_only = self.file_only.or((effect == Effect::Numbers).then_some(name));
            match value {
                Field::Switch(value) => *value = true,
                Field::Count(value) => *value = all(matches, name)[0],
                Field::Number(value) => *value = all(matches, name)[0],
                Field::Mode(value) => *value = all(matches, name)[0],
                Field::OptionalCount(value) => *value = all(matches, name).pop(),
                Field::Seed(value) => *value = all(matches, name).pop(),
                Field::Structure(value) => *value = all(matches, name).pop(),
                Field::Strings(value) => *value = all(matches, name),
                Field::Ids(value) => *value = all(matches, name),
                Field::OptionalIds(value) => *value = Some(all(matches, name)),
                Field::Biases(biases) => {
                    for (id, bias) in all(matches, name) {
                        if biases.insert(id, bias).is_some() {
                            let problem = format!("{} has id {id} twice", flag(name));
                            return Err(clap::Error::raw(ErrorKind::ValueValidation, problem));
                        }
                    }
                }
                Field::IdRows(_) => unreachable!("it has no flag"),
            }
        }
        Ok(())
    }
}

impl SamplingFlags {
    /// Checked as far as is possible without a model, which may take minutes to come.
    pub fn params(&self, engine: &EngineConfig) -> Result<Params> {
        ensure!(
            engine.enable_return_routed_experts || self.routed_experts_prompt_start == 0,
            "--routed-experts-prompt-start needs --enable-return-routed-experts"
        );
        let any_model =
            Limits { vocab_size: usize::MAX, max_model_len: usize::MAX, eos_token_ids: Vec::new() };
        self.select(&any_model, 1).map_err(as_flag)?;
        if let Some(stop) = self.stop.iter().find(|stop| stop.contains(r"\n")) {
            tracing::warn!(r"--stop '{stop}' has a backslash and an n; a newline is $'\n' in bash");
        }
        Ok(Params::new(self.params.clone(), engine.enable_return_routed_experts))
    }

    /// A flag that was given and changes only what a rollout file holds.
    pub fn file_only_flag(&self, engine: &EngineConfig) -> Option<String> {
        let experts = engine.enable_return_routed_experts.then_some("enable_return_routed_experts");
        self.file_only.or(experts).map(flag)
    }
}

/// Checks the flags against the model once, so that no row is blamed for them.
pub fn check(params: &Params, engine: &Engine) -> Result<()> {
    // These offsets depend on each row's length.
    let params = SamplingParams {
        routed_experts_prompt_start: 0,
        prompt_logprob_start: 0,
        ..params.with_seed(0)
    };
    match engine.check(Request::new(vec![0], params)) {
        Err(error) if error.param != "token_ids" => Err(as_flag(error)),
        _ => Ok(()),
    }
}

pub fn draw_seed() -> u64 {
    let seed = crate::random_seed();
    tracing::info!("drew a seed; --seed {seed} gives these samples again");
    seed
}

/// The flag that sets a parameter.
pub fn flag(param: &str) -> String {
    if param == "n" { "-n".into() } else { format!("--{}", param.replace('_', "-")) }
}

pub fn as_flag(error: RequestError) -> anyhow::Error {
    anyhow!("{} {}", flag(error.param), error.problem)
}

fn parse_top_k(text: &str) -> Result<u32, &'static str> {
    if text == "-1" { Ok(0) } else { text.parse().or(Err("expected a count, or 0 or -1 for off")) }
}

fn parse_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parse =
        |(id, bias): (&str, &str)| Some((id.trim().parse().ok()?, bias.trim().parse().ok()?));
    text.split_once('=').and_then(parse).ok_or("expected ID=BIAS, as in 13=-5,198=2.5")
}
