import { readFileSync } from "node:fs";

try {
  const numbers = JSON.parse(readFileSync(process.argv[2], "utf8"));
  if (!Array.isArray(numbers) || !numbers.every(Number.isFinite)) throw new Error("expected a list of numbers");
  console.log(String(numbers.reduce((sum, number) => sum + number, 0)));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
