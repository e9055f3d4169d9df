use serde_json::Value;
use weightpack_dct::conformance::{TOLERANCE, run};
use weightpack_dct::{Dct, Error};

/// Which vectors pass when `spoil` is applied to the CPU's output.
fn passes(spoil: impl Fn(&mut Vec<f32>)) -> Vec<bool> {
    let outcomes = run(|spectrum| {
        let mut values = spectrum.decode()?;
        spoil(&mut values);
        Ok::<_, Error>(values)
    });
    outcomes.unwrap().iter().map(|outcome| outcome.passed).collect()
}

#[test]
fn a_right_decoder_passes_and_wrong_ones_fail() {
    assert_eq!(passes(|_| {}), [true; 6]);
    assert_eq!(passes(|values| values.reverse()), [false, true, false, false, true, true]);
    assert_eq!(
        passes(|values| values.iter_mut().for_each(|value| *value *= 2.0)),
        [false, false, false, false, true, false]
    );
    assert_eq!(passes(|values| values.fill(0.0)), [false, false, false, false, true, false]);
    assert_eq!(passes(|values| values[3] = f32::NAN), [false; 6]);
    assert_eq!(passes(|values| values.push(0.0)), [false; 6]);
}

#[test]
fn the_vectors_are_the_published_ones() {
    let Some(folder) = weightpack_testkit::shared("testdata/hct") else { return };
    let vectors: Vec<Value> =
        serde_json::from_slice(&std::fs::read(folder.join("hct_vectors.json")).unwrap()).unwrap();
    let mut seen = Vec::new();
    let outcomes =
        run(|spectrum| spectrum.decode().inspect(|values| seen.push((spectrum.kept(), values.clone()))));
    let outcomes = outcomes.unwrap();
    assert_eq!(outcomes.len(), vectors.len());
    for ((outcome, (kept, output)), vector) in outcomes.iter().zip(seen).zip(&vectors) {
        assert_eq!(vector["name"], outcome.name);
        assert_eq!(vector["shape"], Value::from(outcome.shape));
        assert_eq!(vector["retained_count"], kept);
        assert_eq!(vector["published_cosine"], outcome.expected);
        assert_eq!(vector["tolerance"], TOLERANCE);
        assert!(
            (vector["recomputed_cosine_f16_coefficients"].as_f64().unwrap() - outcome.measured).abs() < 1e-7
        );

        let numbers = |key: &str| serde_json::from_value::<Vec<f64>>(vector[key].clone()).unwrap();
        let (mut input, published) = (numbers("input"), numbers("dct_coefficients"));
        let dct = Dct::new(outcome.shape[0], outcome.shape[1]).unwrap();
        dct.forward(&mut input).unwrap();
        assert!(input.iter().zip(&published).all(|(a, b)| (a - b).abs() < 1e-8));
        // Each coefficient of the built-in input was either dropped or is the published one.
        let mut output: Vec<f64> = output.into_iter().map(f64::from).collect();
        dct.forward(&mut output).unwrap();
        assert!(output.iter().zip(&published).all(|(a, b)| a.abs() < 1e-5 || (a / b - 1.0).abs() < 1e-3));
    }
}
