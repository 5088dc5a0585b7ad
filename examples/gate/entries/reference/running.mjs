import { createInterface } from "node:readline";

let total = 0;
for await (const line of createInterface({ input: process.stdin })) console.log(String((total += Number(line))));
