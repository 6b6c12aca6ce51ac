//! Bandwidth and latency against block size, as SVG.

use std::fmt::Write;

use super::case::size_text;
use super::report::{Figures, Row, number};

const PANEL_WIDTH: f64 = 460.0;
const PANEL_HEIGHT: f64 = 330.0;
/// The plotting area within a panel.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 435.0;
const TOP: f64 = 40.0;
const BOTTOM: f64 = 280.0;

/// Okabe and Ito's palette, which suits colour-blind readers.
const COLOURS: [&str; 7] =
    ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000"];

struct Series {
    name: String,
    is_limit: bool,
    points: Vec<(u64, Figures)>,
}

pub fn svg(rows: &[Row]) -> String {
    let all = series(rows);
    let width = 2.0 * PANEL_WIDTH;
    let height = PANEL_HEIGHT + 18.0 * all.len() as f64 + 8.0;
    let mut out = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12'>\n<rect width='100%' height='100%' fill='#fff'/>\n"
    );
    let bandwidth = Panel { title: "Bandwidth, GB/s", logarithmic: false, value: |f| f.gb_per_s };
    let latency =
        Panel { title: "Median latency of a request, µs", logarithmic: true, value: |f| f.p50_us };
    for (x, panel) in [(0.0, bandwidth), (PANEL_WIDTH, latency)] {
        let _ = write!(out, "<g transform='translate({x})'>\n{}</g>\n", panel.draw(&all));
    }
    for (index, series) in all.iter().enumerate() {
        let y = PANEL_HEIGHT + 18.0 * index as f64 + 8.0;
        line(&mut out, &[(LEFT, y), (LEFT + 24.0, y)], &stroke(index, series));
        text(&mut out, LEFT + 32.0, y + 4.0, "start", &series.name);
    }
    out + "</svg>\n"
}

fn series(rows: &[Row]) -> Vec<Series> {
    let work = |row: &Row| (row.case.op, row.case.memory, row.case.size);
    let batches_differ =
        |row: &Row| rows.iter().filter(|other| work(other) == work(row)).count() > 1;
    let mut all: Vec<Series> = Vec::new();
    for row in rows {
        let mut detail = format!("{}, {}", row.case.op, row.case.memory);
        if batches_differ(row) {
            detail += &format!(", batch {}", row.case.batch);
        }
        let limits = row.limits.iter().map(|limit| (&limit.name, limit.figures, true));
        for (name, figures, is_limit) in
            [(&row.transport, row.figures, false)].into_iter().chain(limits)
        {
            let name = format!("{name}: {detail}");
            let point = (row.case.size, figures);
            match all.iter_mut().find(|series| series.name == name) {
                Some(series) => series.points.push(point),
                None => all.push(Series { name, is_limit, points: vec![point] }),
            }
        }
    }
    all.iter_mut().for_each(|series| series.points.sort_by_key(|point| point.0));
    all
}

struct Panel {
    title: &'static str,
    logarithmic: bool,
    value: fn(&Figures) -> f64,
}

impl Panel {
    fn draw(&self, all: &[Series]) -> String {
        let points = || all.iter().flat_map(|series| &series.points);
        let mut sizes: Vec<u64> = points().map(|point| point.0).collect();
        sizes.sort_unstable();
        sizes.dedup();
        let ticks = self.ticks(points().map(|point| (self.value)(&point.1)));
        let ends = [sizes.first(), sizes.last()].map(|size| (*size.unwrap_or(&1) as f64).log2());
        let x = |size: u64| LEFT + (RIGHT - LEFT) * share((size as f64).log2(), ends);
        let scale = |value: f64| if self.logarithmic { value.max(1e-9).log10() } else { value };
        let ends = [ticks[0], ticks[ticks.len() - 1]].map(scale);
        let y = |value: f64| BOTTOM - (BOTTOM - TOP) * share(scale(value), ends);

        let mut out = String::new();
        text(&mut out, (LEFT + RIGHT) / 2.0, TOP - 16.0, "middle", self.title);
        text(&mut out, (LEFT + RIGHT) / 2.0, BOTTOM + 36.0, "middle", "bytes a block");
        for &tick in &ticks {
            line(&mut out, &[(LEFT, y(tick)), (RIGHT, y(tick))], "stroke='#ddd'");
            let label = number(tick).parse::<f64>().unwrap_or(tick).to_string();
            text(&mut out, LEFT - 8.0, y(tick) + 4.0, "end", &label);
        }
        let mut free_from = 0.0;
        for size in sizes {
            if x(size) >= free_from {
                text(&mut out, x(size), BOTTOM + 18.0, "middle", &size_text(size));
                free_from = x(size) + 34.0;
            }
        }
        for (index, series) in all.iter().enumerate() {
            let place = |(size, figures): &(u64, Figures)| (x(*size), y((self.value)(figures)));
            let places: Vec<_> = series.points.iter().map(place).collect();
            line(&mut out, &places, &stroke(index, series));
            for (x, y) in places {
                let colour = COLOURS[index % COLOURS.len()];
                let _ = writeln!(out, "<circle cx='{x:.1}' cy='{y:.1}' r='3' fill='{colour}'/>");
            }
        }
        out
    }

    /// At least two round values that enclose all of `values`.
    fn ticks(&self, values: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
        let values = values.map(|value| value.clamp(1e-6, 1e12));
        let most = values.clone().fold(1e-6, f64::max);
        if self.logarithmic {
            let first = values.fold(most, f64::min).log10().floor() as i32;
            let last = (most.log10().ceil() as i32).max(first + 1);
            return (first..=last).map(|power| 10f64.powi(power)).collect();
        }
        let unit = 10f64.powf((most / 5.0).log10().floor());
        let step = [1.0, 2.0, 5.0].into_iter().find(|step| step * unit * 6.0 >= most);
        let step = step.unwrap_or(10.0) * unit;
        (0..=(most / step).ceil() as u32).map(|index| f64::from(index) * step).collect()
    }
}

/// How far `value` is from one end to the other; half way if they are the same.
fn share(value: f64, [low, high]: [f64; 2]) -> f64 {
    if high > low { ((value - low) / (high - low)).clamp(0.0, 1.0) } else { 0.5 }
}

fn stroke(index: usize, series: &Series) -> String {
    let dashes = if series.is_limit { "5 4" } else { "none" };
    let colour = COLOURS[index % COLOURS.len()];
    format!("stroke='{colour}' stroke-width='2' stroke-dasharray='{dashes}'")
}

fn line(out: &mut String, places: &[(f64, f64)], style: &str) {
    let points: Vec<_> = places.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
    let _ = writeln!(out, "<polyline points='{}' fill='none' {style}/>", points.join(" "));
}

fn text(out: &mut String, x: f64, y: f64, anchor: &str, words: &str) {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    let _ = writeln!(out, "<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{words}</text>");
}
