/** An op's rule of backpropagation, worked out with the run's numbers where they are few. */
import { useState } from "preact/hooks";
import type { NumberArray, RuleView } from "../../document/schema";
import { formatNumber } from "../../format";

// The results share this many lines, so that all of them are in sight on a laptop.
const MOST_LINES = 15;
const MOST_COLUMNS = 6;
const LETTER = /(?<![.\w])[a-zA-Z](?!\w)/g;

const bracketed = (text: string) => (text.startsWith("-") ? `(${text})` : text);

export function LocalRule({ rule, mayBroadcast }: { rule: RuleView; mayBroadcast: boolean }) {
  const [numbers, results] = [rule.numbers ?? {}, rule.results ?? {}];
  const symbol = (letter: string) => rule.symbols[letter] ?? letter;
  const named = (formula: string) =>
    formula.replace(LETTER, (letter, at: number) =>
      formula[at - 2] === "," ? symbol(letter) : bracketed(symbol(letter)),
    );
  /** With each scalar's number in place of its name. `g.reshape(…)` keeps its name. */
  const worked = (formula: string) =>
    formula.replace(LETTER, (letter, at: number) => {
      const isScalar = numbers[letter]?.shape.length === 0;
      const isOperand =
        !/[.[]/.test(formula[at + 1] ?? "") && !/_like\($/.test(formula.slice(0, at));
      const number = numbers[letter]?.data[0];
      return bracketed(isScalar && isOperand ? formatNumber(number) : symbol(letter));
    });
  const gradients = Object.entries(rule.backward);
  const steps = Object.entries(rule.steps);
  const arrays = Object.entries(numbers).filter(([, array]) => array.shape.length);
  return (
    <details class="tl-rule" data-panel="rule" open>
      <summary>Local rule</summary>
      <div>
        {symbol("y")} = {named(rule.forward)}
        <span class="tl-quiet">
          , {symbol("g")} = ∂L/∂{symbol("y")}
        </span>
      </div>
      {steps.map(([letter, formula]) => (
        <div class="tl-quiet">
          {symbol(letter)} = {named(formula)}
        </div>
      ))}
      {gradients.map(([letter, formula]) => (
        <div data-gradient={symbol(letter)}>
          <b>
            ∂L/∂{symbol(letter)} = {named(formula)}
          </b>
          {worked(formula) !== named(formula) && formula !== "g" && ` = ${worked(formula)}`}
          {results[letter] && (
            <>
              {" "}
              ={" "}
              <Matrix
                array={results[letter]}
                lines={Math.floor((MOST_LINES - steps.length) / gradients.length)}
              />
            </>
          )}
        </div>
      ))}
      {mayBroadcast && (
        <p class="tl-quiet tl-small">Each is summed where its operand was broadcast.</p>
      )}
      {arrays.length > 0 && (
        <details>
          <summary class="tl-quiet">
            The numbers of {arrays.map(([letter]) => symbol(letter)).join(", ")}
          </summary>
          {arrays.map(([letter, array]) => (
            <div>
              {symbol(letter)} = <Matrix array={array} lines={MOST_LINES} />
            </div>
          ))}
        </details>
      )}
    </details>
  );
}

/** What does not fit in so many lines, or in the inspector's width, shows after a click. */
function Matrix({ array: { shape, data }, lines }: { array: NumberArray; lines: number }) {
  const [showsAll, setShowsAll] = useState(false);
  if (!shape.length) return <>{formatNumber(data[0])}</>;
  const width = shape.at(-1) ?? 1;
  const columns = showsAll ? width : Math.min(width, MOST_COLUMNS);
  const shown = data.filter((_, at) => showsAll || (at % width < columns && at < lines * width));
  return (
    <>
      <span class="tl-matrix" style={{ gridTemplateColumns: `repeat(${columns}, auto)` }}>
        {shown.map((number) => (
          <span>{formatNumber(number, 3)} </span>
        ))}
      </span>
      {shown.length < data.length && (
        <button
          class="tl-link"
          aria-label={`Show all ${shape.join("×")}`}
          title={`Show all ${shape.join("×")}`}
          onClick={() => setShowsAll(true)}
        >
          …
        </button>
      )}
    </>
  );
}
