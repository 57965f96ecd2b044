//! `rrmaj report`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use super::table;
use super::terminal::print_diagnostic;
use crate::error::Error;
use crate::report;
use crate::store::{self, RunDirectory, StudyDirectory, StudyRun};

#[derive(Args)]
pub struct ReportArgs {
    /// Run directories, or study directories
    #[arg(value_name = "DIR", required = true)]
    run_directories: Vec<PathBuf>,
    /// Compare the runs, paired by question; the first is the reference
    #[arg(long)]
    compare: bool,
    /// Write one report across the runs, by dataset and team, with their seeds pooled
    #[arg(long, conflicts_with = "compare", requires = "output")]
    tables: bool,
    /// Merge the runs or studies into this directory; with --compare or --tables, write the report there [default: the first run's directory]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
}

impl ReportArgs {
    pub fn run(self) -> Result<(), Error> {
        let out = &mut io::stdout().lock();
        let studies = self.run_directories.iter().map(|directory| StudyDirectory::open(directory));
        if let Some(studies) = studies.collect::<Option<Vec<_>>>().filter(|_| !self.compare && !self.tables) {
            return self.report_studies(out, studies);
        }
        if let Some(output_directory) = self.output.as_ref().filter(|_| self.tables) {
            return self.report_across_runs(out, &StudyDirectory::check_output(output_directory)?);
        }
        let mut runs = self.run_directories.iter().map(RunDirectory::open).collect::<Result<Vec<_>, _>>()?;
        if self.compare {
            let (comparison, output_directory) =
                (report::compare_runs(&runs)?, self.output.as_ref().unwrap_or(&self.run_directories[0]));
            for path in comparison.write_files(output_directory)? {
                print_diagnostic("note", &format!("the previous comparison is kept as {}", path.display()));
            }
            table::write_comparison(out, &comparison)?;
            return Ok(table::write_path(out, &output_directory.join("compare.html"))?);
        }
        let run = match &self.output {
            Some(output_directory) => store::merge_runs(&runs, output_directory)?,
            None if runs.len() == 1 => runs.remove(0),
            None => {
                return Err(Error::Settings(
                    "several run directories were given; merge them with -o DIR, or use --compare or --tables".into(),
                ));
            }
        };
        let summary = report::write_report(&run, run.read_last_throughput())?;
        Ok(table::write_summary(out, &summary, &run.dir)?)
    }

    /// Merges `studies` if `output` is set, and rebuilds the reports of the result and of its runs.
    fn report_studies(&self, out: &mut impl Write, mut studies: Vec<StudyDirectory>) -> Result<(), Error> {
        let study = match &self.output {
            Some(output_directory) => {
                let merged = StudyDirectory::check_output(output_directory)?;
                merged.merge_studies(&studies)?;
                merged
            }
            None if studies.len() == 1 => studies.remove(0),
            None => return Err(Error::Settings("several studies were given; merge them with -o DIR".into())),
        };
        let runs = study.list_runs()?;
        for StudyRun { run, .. } in &runs {
            report::write_report(run, run.read_last_throughput())?;
        }
        Ok(table::write_study_report(out, &report::write_study_report(&runs, &study)?, &study.dir)?)
    }

    fn report_across_runs(&self, out: &mut impl Write, output: &StudyDirectory) -> Result<(), Error> {
        let mut runs = Vec::new();
        for directory in &self.run_directories {
            match StudyDirectory::open(directory) {
                Some(study) => runs.extend(study.list_runs()?),
                None => runs.push(StudyRun::from_run(RunDirectory::open(directory)?)),
            }
        }
        Ok(table::write_study_report(out, &report::write_study_report(&runs, output)?, &output.dir)?)
    }
}
