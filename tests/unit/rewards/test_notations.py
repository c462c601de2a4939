"""Units, variables, words, languages and notations: what is paid, what is not, and the reason that is given."""

# ruff: noqa: RUF001 - the characters of other scripts are meant.

import random
from itertools import permutations

import pytest

from megatron_rl.rewards.math_equality import answer_key
from megatron_rl.rewards.scoring import choice_score, math_score
from megatron_rl.rewards.units import _TERMS, read_reference

OPTIONS = ["copper", "4", "zinc", "B vitamins"]


def pairs(table):
    """The lines of a table whose two columns are parted by two bars."""
    lines = [line.replace("\\n\\", "\n\\") for line in table.strip().splitlines()]
    return [tuple(cell.strip() for cell in line.split("||")) for line in lines]


def paid(table, form="{}", tolerance=None):
    """The pairs of a reference and a response that earn a reward."""
    return [pair for pair in table if math_score(form.format(pair[1]), [pair[0]], tolerance).value]


# Each is paid for the other.
SAME = pairs(r"""
7\text{ cm} || 7\,\mathrm{cm}
7\text{ cm} || 7 centimetres
7\text{ cm} || 7cm
7\text{ cm} || \text{7 cm}
7\text{ cm} || 7
7 || 7 s
7 || 7 \text{ (in total)}
7 || 7^{\text{th}}
7 || 7个
7 (boxes) || 7
7 [m/s] || 7
7 \text{ apples} || 7 \text{ red apples}
7\text{ cm}^2 || 7 \text{ square centimeters}
7\text{ cm}^2 || 7 \text{ square units}
7\text{ cm}^2 || 7平方厘米
7 sq. ft. || 7\text{ ft}^2
7 km/h || 7 \text{ kilometers per hour}
7 mph || 7\ \frac{\text{miles}}{\text{hour}}
7 m/s^2 || 7\,\mathrm{m\,s^{-2}}
7 m/s^2 || 7 N/kg
7 J || 7\ \text{N}\cdot\text{m}
7 mL || 7 cm³
7\,\mu\text{F} || 7 \text{ microfarads}
7\,\text{k}\Omega || 7 kΩ
7 hrs || 7 hours
7^\circ\text{C} || 7 degrees Celsius
7^\circ\text{C} || 7^\circ
7^\circ || 7 \text{ degrees}
\$7 || 7 \text{ dollars}
\$7 || 7 \text{ dollars per day}
\frac{7}{2}\text{ m} || 3.5 m
7\sqrt{2} cm || \sqrt{98}
7\pi \text{ cm}^2 || 7π
7 \text{ million dollars} || 7000000
2 h 15 min || 2 \text{ hours } 15 \text{ minutes}
3\text{ cm}, 7\text{ cm} || 7, 3
30^\circ, 70^\circ || 70^\circ, 30^\circ
2 m || m + m
3 m g || 3gm
\frac12 m v^2 || \frac{mv^2}{2}
\frac{1}{2} m || 0.5 m
9:15 \text{ a.m.} || 9:15 AM
9:15 \text{ p.m.} || 21:15
\text{9:15 p.m.} || 9:15
9 p.m. || 9\!:\!00\text{ pm}
37.5\% || 37.5
37.5\% || 0.375
37.5\% || \frac38
37.5\% || 37.5 \text{ percent}
33\frac13\% || \frac{1}{3}
4+3\mathrm{i} || 3i+4
9-i || 9.0-1.0i
2i || (1+i)^2
\mathrm{e}^2 || e^{2}
0.\overline{27} || \frac{3}{11}
0.1\overline{6} || 1/6
0.\dot{1}4285\dot{7} || \frac17
0.666\ldots || \frac23
2{,}5 || 2.5
3½ || 3.5
2√3 || \sqrt{12}
π/4 || \frac{\pi}{4}
(-\infty, 4] || x \leq 4
(-\infty, 4] || x ≤ 4
[-1, 4) || -1 \le t < 4
(4, \infty) || \{x \mid x > 4\}
(-\infty, 1) \cup (4, \infty) || x < 1 \text{ or } x > 4
\text{seven} || 7
\text{minus two thirds} || -\frac23
\text{one hundred and forty-two} || 142
٤٢ || 42
3万 || 30000
\text{(D)} || d
\textbf{(D)}\ 7 || 7
(2+i, 3) || (i+2, 3)
x^2 - 3 = 0 || 2x^2 = 6
f(x) = 2x + 2 || f(x) = 2(x + 1)
\angle A = 30^\circ || \angle A = 30
7 || 7 \text{ two-digit numbers}
7 || 7 \text{ T-shirts}
7 || 7 \text{ hundred-dollar bills}
7 || 7 \text{ o'clock}
7 || 7 \text{ wrong answers}
7 || 7\,\text{G}
7 || 7 mmHg
7 || 7 ppm
7 || 7 pF
7 || 7\Omega
1 || 1 egg
7V || 7 \text{ volts}
7 m/s || 7 ms^{-1}
7 km/h || 7 \text{ km an hour}
£7 || 7 \text{ pounds}
7 hours || 7 hours per week
7 eggs || 7 eggs per hour
7\text{ N s} || 7\text{ Ns}
7\text{ kWh} || 7\text{ kilowatt-hours}
7^\circ\text{C} || 7\text{ C}
7 boxes || 7 \text{ box}
(1+\sqrt7) cm || 1+\sqrt7
3 \text{ red and } 7 \text{ blue} || 7 \text{ blue}, 3 \text{ red}
7BIL || 7ILB
no || No
up || Up
bay || \text{Bay}
lynx || Lynx
7x || g'(x) = 7x
7 || g''(2) = 7
(1,7) || P' = (1,7)
x = 7 || 7 = x
1, 7 || x=1 \lor x=7
1, 7 || x=1, \quad x=7
1:2:7 || a:b:c = 1 : 2 : 7
R_1 + \Gamma || \Gamma + R_1
""")
# Neither is paid for the other.
DIFFERENT = pairs(r"""
\frac{3}{2} k T || \frac{3}{2}
\frac13 m L^2 || \frac13
2 m g h || 2
2 mgh || 2
2 g h || 2
4 abc || 4
4 xyz || 4
4 nRT || 4
4 R || 4
4 ab || 4 ac
2 + 3 s || 5
4\mathrm{x} || 4
4\mathrm{xy} || 4
4+3\mathrm{i} || 7
4+3\text{i} || 4-3\text{i}
4\mathrm{e} || 4
4\mathbf{j} || 4
4 θ || 4
3R^2 || 3r^2
\frac{m}{M} || \frac{M}{m}
f'(x) || f(x)
10^{-20} x || 10^{-21} x
(10^{-9}, 1) || (0.00000001, 1)
2(3) || 5
7\text{ cm} || 7\text{ mm}
7 cm || 7 inches
7\text{ cm}^2 || 7\text{ cm}^3
7\text{ cm} || 7 \text{ square cm}
7\text{ mW} || 7\text{ MW}
7\text{ mN} || 7\text{ N m}
7\text{ ms} || 7\text{ m/s}
7 m/s || 7 m/s^2
7 miles || 7 miles per hour
7 hours || 7 minutes
7^\circ\text{C} || 7^\circ\text{F}
7^\circ\text{C} || 7 \text{ K}
7^\circ || 7 \text{ radians}
\$7 || 7 \text{ cents}
\$7 || €7
7 \text{ apples} || 7 \text{ pears}
7 \text{ m north} || 7 \text{ m south}
7米 || 7千米
2\text{ h } 30\text{ min} || 3\text{ h } 20\text{ min}
9:15 \text{ a.m.} || 9:15 \text{ p.m.}
9 am || 9 pm
9:15 \text{ a.m.} || 21:15
8:20 || 4:10
37.5\% || 0.375\%
37.5\% || 3.75
37.5\% || 37.5^\circ
7 \text{ hundred} || 7
7 \text{ thirds} || 7
7 \text{ squared} || 7
7 \text{ or eight} || 7
0.\overline{27} || 0.27
(-\infty, 4] || x < 4
(-\infty, 4] || x \ge 4
(1, 4) || x < 1 \text{ or } x > 4
x > 4 || y > 4
\pm 4 || 4
x^2 + 3 = 0 || x^2 + 4 = 0
x^3 = 1 || x^5 = 1
ABC || ACB
4 axy || 4
4(ab) || 4
4/m || 4
4 m || 4 m v
\omega || \Omega
x = \delta || x = \Delta
2\gamma || 2\Gamma
R_1 || r_1
mg || Mg
f'(x) + g(x) || f(x) + g'(x)
y' = 2x || y = 2x
2:3:4 || 1:2:3
1:2:4 || 1:4:2
7 \text{ cubic units} || 7 \text{ square units}
7 \text{ cm} || 7 \text{ square units}
7^\circ \text{ north of east} || 7^\circ \text{ east of north}
7^\circ\text{E} || 7^\circ\text{W}
\$7 \text{ per hour} || \$7 \text{ per day}
3 \text{ red and } 7 \text{ blue} || 7 \text{ red and } 3 \text{ blue}
\text{(D)} || \text{(A)}, \text{(D)}
\text{(D)} || \text{(A)} \text{(D)}
\text{(A)}, \text{(D)} || \text{(B)}, \text{(D)}
\textbf{(A)}\ 7 || \textbf{(D)}\ 7
7 || x=1 \lor x=3 \lor x=7
7 || x=1 \\ x=7
""")
# The second is not paid for the first. Against a reference that is a number, some of these letters are a unit.
INCOMPLETE = pairs(r"""
\frac{3}{2} mg || \frac{3}{2}
2\pi m || 2\pi
2\pi ft || 2\pi
\frac13 mga || \frac13
\frac13 BIL || \frac13
\frac13 M\Omega^2 || \frac13
\frac13 \mu mg || \frac13
7kqa || 7
7 kT || 7
7pqrst || 7
7abcde || 7
s^2 + 7st || s^2 + 7
a_1 + 7nd || a_1 + 7
4 + 3kg || 7
x = 7 || 2x + 1 = 15
x = 7 || x + 1 = 8
x = 7 || x = 2x - 7
""")
PAID_IN_PROSE = pairs(r"""
-8 || The answer is negative 8.
-8 || So it is minus 8 degrees.
-8 || It ends at 8 degrees below zero.
48 || The answer is forty-eight.
0.75 || Answer: three quarters
2.5 || The answer is two and a half.
12 || There are twelve apples.
64 || The answer is 8 squared.
\sqrt{7} || The answer is the square root of 7.
13 || The answer is 13, not 12.
48 || The answer is 48. Let me check: 48/6 = 8.
48 || The answer is 48, because 48/6 = 8.
48 || The answer is 48 (48/6 = 8).
48 || The answer is 48. Let me check the answer: 48/6 = 8.
48 || The answer is 48. If the answer is right, 48/6 = 8.
48 || So she has 48 cards. Let me check: 48/6 = 8.
48 || So $x = 48$. To verify, $48/6 = 8$. Correct!
48 || I get 42. Let me check: 42/6 = 7, which is wrong. So 6 * 8 = 48.
48 || I guess 42. Let me check: 6 * 8 = 48.
87.5\% || So the share is 87.5%.
0.875 || So the share is 87.5 percent.
8 cm || So the side is 8 centimeters long.
8 cm || That makes 8 in all.
8 || The rope is 8m long.
8 || She comes 8th.
8 || She needs 8 CDs.
9:15 p.m. || The train leaves at 9:15 p.m. on the dot.
2x + 8 || Therefore the line is 2x + 8.
\frac{\pi}{8} || So the angle is π/8.
1/3 || The answer is 0.333...
\text{Yes} || Answer: Yes. It has 3 roots.
-8 || 所以答案是-8。
-8 || 答案是负8。
8 || 答案为8个，因为8÷2=4。
\frac{1}{8} || 所以概率是\frac{1}{8}。
8 || Die Antwort ist 8. Das dauerte 3 Schritte.
8 || Ответ: 8 яблок. Проверка заняла 3 шага.
8 || 정답은 8입니다.
8 || Each bag has 4. Let me check how many are in two bags: 4 * 2 = 8.
8 || He pays in 4. Checking account: 4 + 4 = 8.
8 || A meal is $4. Total check: 2 * 4 = 8.
8 || It costs 10. The amount to check out with is 10 - 2 = 8.
8 || Answer: With 2 bags, because each has 4, there are 8.
8 || We confirm the answer is 8. It took 3 steps.
8 || She has 8 apps.
8 || She earns 8 a day.
8 || There are 8 gyms.
8 || It needs 8 tsp.
8 || It is 8x faster.
8 || It sends 8Mb per hour.
8 || That is $8k per month.
8 || It holds no more than 8 boxes.
8 || Step 3 - 8 apples remain.
8 || Week 3:8 pages
\frac38 || The rope is $\frac38$ m.
2\sqrt{7} || The force is $2\sqrt{7}$ N.
\$8 || It costs $8 dollars.
8 cm || It is $\boxed{8}$ centimetres long.
8 || The answer is approximately\n\[ 8 \]
8 || The answer is simple. She has 8 apples.
no || Answer: No
ant || <answer>Ant</answer>
8 || {"answer": 8}
8 || {"answer": "8", "confidence": 0.9}
\frac18 || {"answer": "\\frac{1}{8}"}
""")
UNPAID_IN_PROSE = pairs(r"""
8 || The answer is negative 8.
8 || The answer is negative $8$.
8 || The answer is 8 squared.
8 || The answer is 8 and a half.
8 || The answer is 8 hundred.
8 || The answer is the square root of 8.
8 || The answer is not 8.
8 || The answer is half of 8.
8 || The answer is 8 divided by 3.
8 || The answer is 8 to 10.
8 || The answer is less than 8.
8 || The answer is seven or eight.
8 || The answer is 8. Or maybe 9.
8 || It is 7 cm or 8 cm.
1 || The answer is one of those.
8 || The answer is 48, because 48/6 = 8.
8 || So she has 48 cards. Let me check: 48/6 = 8.
8 || Therefore the line is 2x + 8.
8 || So the area is 8x.
8 || The answer is 8 mgh.
\frac12 || So the energy is \frac12 m v^2.
8 || So the angle is π/8.
8 || So the side is 3√8.
8 || Das ergibt 2,8.
8 cm || So the side is 8 km.
8 cm || The answer is $8$ meters.
15 || The train leaves at 9:15.
9:15 p.m. || The train leaves at 9:15 a.m.
8 || 所以答案是-8。
8 || 答案是7或8。
8 || \boxed{7}或\boxed{8}
8 || Die Antwort ist 7 oder 8.
4 || Each bag has 4. Let me check how many are in two bags: 4 * 2 = 8.
4 || He pays in 4. Checking account: 4 + 4 = 8.
4 || I get 4. Let me check: 4 * 2 = 8. That is wrong.
2 || Answer: With 2 bags, because each has 4, there are 8.
8 || The answer is 8, because it fits, or maybe 9.
8 || {"answer": [7, 8]}
8 cm || It is $\boxed{8}$ km.
8 cm || It is $\boxed{8}\,\mathrm{km}$.
9:15 p.m. || It leaves at $\boxed{9:15}$ a.m.
9:15 p.m. || It leaves at 9:15 in the morning.
\text{(D)} || \boxed{\text{(A)}} or \boxed{\text{(D)}}
8 || \boxed{\textbf{(A)}} or \boxed{8}
""")


def test_other_spellings_of_an_answer_are_paid():
    both_ways = SAME + [(second, first) for first, second in SAME]
    assert set(both_ways) - set(paid(both_ways, "\\boxed{{{}}}")) == set()


def test_answers_that_only_look_alike_are_not():
    assert paid(DIFFERENT + [(second, first) for first, second in DIFFERENT], "\\boxed{{{}}}") == []


def test_a_formula_is_not_paid_without_its_variables_nor_an_equation_unsolved():
    assert paid(INCOMPLETE, "\\boxed{{{}}}") == []


@pytest.mark.parametrize("members", ["71, 72", "74, 73", "75, 76, 77", "79i, 78, 80"])
@pytest.mark.parametrize("right_comes_first", [True, False])
def test_a_score_does_not_depend_on_what_was_graded_before(members, right_comes_first):
    members = members.replace("7", "17" if right_comes_first else "27")  # Numbers that this process has not met.
    answers = [members, ", ".join(reversed(members.split(", ")))]
    table = [(f"({members})", answer) for answer in (answers if right_comes_first else reversed(answers))]
    assert paid(table, "\\boxed{{{}}}") == [(f"({members})", members)]


def test_an_answer_in_prose_is_read_with_the_words_that_change_it():
    assert set(PAID_IN_PROSE) - set(paid(PAID_IN_PROSE)) == set()
    assert paid(UNPAID_IN_PROSE) == []


def test_a_tolerance_excuses_no_other_unit_or_variable():
    right = pairs(r"""
        4.2 km || \boxed{4.21\text{ kilometers}}
        4.2 sr || The answer is 4.21 sr
        4.2 Bq || \boxed{4.21}
        42\% || \boxed{0.421}
        0.42 || It is 42.1%.
        4.2 S/m || \boxed{4.21}
        4.2 MeV/c^2 || \boxed{4.21 \text{ MeV}/c^2}
        4.2 G || \boxed{4.21}
        21/5 m || \boxed{4.21}
        \sqrt{18} m/s || \boxed{4.24}
        10^{4} N || \boxed{10001}
        4.2 || \boxed{4.21 \text{ u}}
        4.2 || \boxed{4.21 AU}
        4.2 || \boxed{4.21 mH}
        4.2 || \boxed{f(1, 2) = 2 \cdot 2.1 \approx 4.2}
        4.2e-3 J/(mol K) || \boxed{C = 4.21 \times 10^{-3}\ \mathrm{J\,mol^{-1}\,K^{-1}}}
    """)
    wrong = pairs(r"""
        4.2 km || \boxed{4.2\text{ cm}}
        4.2 eV || So the gap is 4.2 MeV.
        4.2 || \boxed{4.2 xy}
        4.2 || \boxed{4.2\mathrm{i}}
        4.2 || It is negative 4.2
        4.2 || \boxed{x = 3} or \boxed{x = 4.2}
        4.2 || \boxed{x \approx 3 \text{ or } x \approx 4.2}
        4.2 || \boxed{x >= 4.2}
        42\% || \boxed{0.42\%}
    """)
    assert paid(right + wrong, tolerance=0.01) == right


def test_votes_do_not_join_answers_that_differ():
    answers = ["7", "4+3\\mathrm{i}", "7 xy", "7 xz", "7R", "7r", "8:20", "4:10", "8:20 pm"]
    assert len({*map(answer_key, answers)}) == len(answers)


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("Here $\\boxed{T \\gg 1}$.\n\nAnswer: C", "C"),
        ("Answer: C, since $\\boxed{T \\gg 1}$", "C"),
        ("$\\boxed{A = \\pi r^2}$\nSo I pick option D", "D"),
        ("\\boxed{A = \\pi r^2}", None),
        ("\\boxed{F = q v B}", None),
        ("\\boxed{3 A}", None),
        ("Answer: 25 °C", None),
        ("Answer: B + C", None),
        ("\\boxed{B = 4}", "B"),
        ("\\boxed{4}", "B"),
        ("Answer: B vitamins", "D"),
        ("First \\boxed{4}. Answer: C", "C"),
        ("\\boxed{A}\nNo. The answer is C.", "C"),
        ("\\boxed{A}\nThis answer is correct, and the answer is not C.", "A"),
        ("Answer: A\n\\boxed{A, C}", None),
        ("所以答案是D。", "D"),
        ("故选：（Ｄ）", "D"),
        ("答案为选项D，因为A太软。", "D"),
        ("答案是C或D。", None),
        ("答案是C、D。", None),
        ("答案不是D。", None),
        ("答えはDです。", "D"),
        ("정답은 D입니다.", "D"),
        ("Die Antwort lautet D.\nA ist zu weich.", "D"),
        ("Die Antwort ist C oder D.", None),
        ("La respuesta correcta es la D.", "D"),
        ("Réponse : D", "D"),
        ("Ответ: D", "D"),
        ("It is \\boxed{C}. If it were about wires, the answer would be A.", "C"),
        ("Answer: C. If it were about wires, the answer would be A.", "C"),
        ("\\boxed{C}\nA common wrong answer is A.", "C"),
        ("Answer: C\nA common wrong answer is A.", "C"),
        ("\\boxed{C}\n\n#### Option A\nIt is soft.", "C"),
        ("Answer: C\n\n#### Option A\nIt is soft.", "C"),
        ("\\boxed{x=3} That rules out C.", None),
        ("Answer: [C] or [D]", None),
        ("Answer: [C], [D]", None),
        ("Answer: (c) or (d)", None),
        ("Answer:\n- C\n- D", None),
        ('{"answer": ["C", "D"]}', None),
        ('{"answer": "C", "why": "A is soft"}', "C"),
        ('The answer is "C".', "C"),
        ("Answer - C", "C"),
        ("Answer = C", "C"),
        ("Choice:C", "C"),
        ("Answer: ✅ C", "C"),
        ("Answer:\n- C", "C"),
        ("[[C]]", "C"),
    ],
)
def test_choices_beside_formulas_and_in_other_languages(response, letter):
    assert choice_score(response, OPTIONS, ["A"]).extracted == letter


@pytest.mark.parametrize(
    ("response", "extracted", "reason"),
    [
        ("So it is 6 metres.", "6 metres", "it equals the reference"),
        ("\\boxed{6 kg}", "6 kg", "the units differ"),
        ("\\boxed{7}", "7", "it differs from the reference"),
        ("I give up.", None, "no final answer was found"),
        ("<think>\\boxed{6}", None, "the thinking never ends"),
        ("\\boxed{6", None, "the last box is never closed"),
        ("It is 5 or 6", None, "it offers several answers"),
        ("\\boxed{" + "6" * 5000 + "}", "6" * 5000, "the answer is too long to compare"),
    ],
    ids=range(8),
)
def test_a_score_says_what_was_extracted_and_why(response, extracted, reason):
    score = math_score(response, ["6 m"])
    assert (score.extracted, score.reason) == (extracted, reason)


VARIABLES = "abcdefghiklmnopqrstuvwxyzABEILMRTV"
# No two of these are the same unit.
UNITS = ["m", "cm", "km", "mm", "g", "kg", "s", "ms", "min", "hours", "J", "kJ", "W", "N", "m/s", "km/h", "L", "feet"]
# {n} and {k} are numbers, {v} to {z} variables, {p} an exponent, {s} a sign and {u} a unit.
SHAPES = [
    "{s}{n} {x}^{p}{y}",
    "{s}{n} {x}{y}{z}^{p}",
    "{s}\\frac{{{n}}}{{{k}}} {x} {y}^{p}",
    "{s}\\sqrt{{{k}}} {x}",
    "{n}{x}^{p} {s} {k} {y}",
    "\\frac{{{n} {x}}}{{{y}^{p} {s} {z}}}",
    "{n} {s} {k}\\mathrm{{i}}",
    "({n}, {s}{k}{x}^{p})",
    "{s}{n} {u}",
    "{s}{n}.{k}\\text{{ {u}}}^{p}",
    "{s}{n}\\sqrt{{{k}}}\\,\\mathrm{{{u}}}",
    "{s}{n} \\times 10^{{-1{p}}} \\text{{ {u}}}",
    "{s}{n} \\times 10^{{-1{p}}} {x}{y}",
    "{s}{n}{x}{y}{z}",
    "{s}\\frac{{{n}}}{{{k}}}{x}{y}{z}",
    "{n}{v}{w}{x}{y}{z}",
    "{n}\\pi {x}{y}",
    "{z}^{p} {s} {k}{x}{y}",
]


def generated(rng, shape):
    """A reference, copies with a variable, unit, sign or exponent changed, and copies with variables left out."""
    *letters, other = rng.sample(VARIABLES, 6)
    units = rng.sample(UNITS, 2)
    signs = rng.sample(["+", "-"], 2)
    powers = rng.sample("2345", 2)
    parts = {"n": rng.randint(2, 99), "k": rng.choice([3, 7, 11]), "u": units[0], "s": signs[0], "p": powers[0]}
    parts |= dict(zip("vwxyz", letters, strict=True))
    changes = [*({name: other} for name in "xyz"), {"u": units[1]}, {"s": signs[1]}, {"p": powers[1]}]
    changes.append({"x": parts["x"].swapcase()})
    omissions = [{"x": ""}, {"y": ""}, dict.fromkeys("vwxyz", ""), {"x": "", "y": ""}]

    def written(values):
        return shape.format(**parts | values).removeprefix("+")

    return written({}), *({*map(written, each)} - {written({})} for each in (changes, omissions))


@pytest.mark.parametrize("shape", SHAPES)
def test_changing_a_variable_unit_sign_or_exponent_or_dropping_a_variable_makes_a_reference_fail(shape):
    rng = random.Random(shape)
    for _ in range(5):
        reference, changed, shortened = generated(rng, shape)
        assert changed
        assert paid([(reference, reference)], "So \\boxed{{{}}}.")
        assert paid([(reference, each) for each in changed | shortened], "So \\boxed{{{}}}.") == []
        assert paid([(each, reference) for each in changed], "The answer is ${}$.") == []


@pytest.mark.parametrize("number", ["7", "2.5", "\\frac{1}{3}", "\\sqrt{5}", "4\\pi ", "1 + 6"])
def test_no_letters_against_a_number_are_taken_for_the_references_unit(number):
    """This needs no parser, so it can try every product of up to three letters."""
    products = ["".join(letters) for count in (1, 2, 3) for letters in permutations("aegikmnstLIB", count)]
    assert [each for each in products if read_reference(number + each).value != number + each] == []


def test_units_are_read_without_the_pattern_that_breaks_in_early_releases_of_python_3_12():
    assert math_score(r"\boxed{3 \text{ or } 4}", ["4"]).reason == "it differs from the reference"
    assert _TERMS.groups == 0  # Newer releases give the right verdict either way.
