// Broken: on an empty list, the loop never meets its end.
import { readFileSync } from "node:fs";

const numbers = JSON.parse(readFileSync(process.argv[2], "utf8"));
let [sum, index] = [0, 0];
do sum += numbers[index];
while (++index !== numbers.length);
console.log(String(sum));
